"""Loading tokenizers, and exporting them with the template that was trained."""

import pytest
from data.data_kit import Labeller, chat, make_tokenizer, split_turns
from transformers import AutoTokenizer, LlamaConfig

from shardtune.data.tokenizer import load_chat_format, make_chat_format
from shardtune.errors import UserError
from shardtune.options.data import DataOptions

MESSAGES = chat("  What is 2+2? ", " Four.\n", "And 3+3?", "Six.")


def test_fourfourml_is_the_default_without_a_template_and_survives_an_export(tmp_path):
    chat_format = load_chat_format("distilbert/distilgpt2", DataOptions())
    assert chat_format.added_token_ids == chat_format.template_token_ids == [50257, 50258, 50259]
    assert chat_format.stop_token_ids == [50259, 50256]
    label = Labeller(chat_format.tokenizer)
    (sample,) = label(MESSAGES)
    assert label.decode(sample.input_ids) == (
        "<|role|>user<|says|>What is 2+2?<|end|>\n<|role|>assistant<|says|>Four.<|end|>\n"
        "<|role|>user<|says|>And 3+3?<|end|>\n<|role|>assistant<|says|>Six.<|end|>"
    )
    assert label.replies([sample]) == ["Four.<|end|>", "Six.<|end|>"]

    chat_format.tokenizer.save_pretrained(tmp_path)  # no config.json, as in an adapter's folder
    served = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(MESSAGES[:3], add_generation_prompt=True)
    assert served["input_ids"] == split_turns([sample])[1][0]
    reloaded = load_chat_format(str(tmp_path), DataOptions(sample_format="fourfourml"))
    assert (reloaded.fingerprint, reloaded.added_token_ids) == (chat_format.fingerprint, [])


def test_a_real_models_own_template():
    chat_format = load_chat_format("HuggingFaceTB/SmolLM2-135M-Instruct", DataOptions())
    assert (chat_format.added_token_ids, chat_format.template_token_ids) == ([], [1, 2])
    assert (chat_format.stop_token_ids, chat_format.warning) == ([2], None)
    label, messages = Labeller(chat_format.tokenizer), chat("Hi", "Hello!", "Bye", "Goodbye.")
    (sample,) = label(messages)
    assert sample.input_ids.tolist() == label.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert label.replies([sample]) == ["Hello!<|im_end|>", "Goodbye.<|im_end|>"]


def test_chatml_adds_only_the_missing_marker():
    chat_format = make_chat_format(make_tokenizer(special=["<|im_start|>"]), DataOptions(sample_format="chatml"))
    assert chat_format.tokenizer.convert_ids_to_tokens(chat_format.added_token_ids) == ["<|im_end|>"]


def test_a_jinja_file_whose_end_marker_is_no_token_is_warned_of(tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}<over>{% endfor %}")
    chat_format = make_chat_format(make_tokenizer(), DataOptions(sample_format=str(tmp_path / "t.jinja")))
    assert "<over>" in chat_format.tokenizer.chat_template and "<over>, which is not a token" in chat_format.warning


def test_saved_truncation_and_padding_are_ignored():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    label = Labeller(tokenizer)
    assert label.replies(label(chat("q", "0123456789"))) == ["0123456789<|im_end|>"]


def test_the_fingerprint_follows_tokenizer_and_template():
    def sign(**kwargs):
        return str(make_chat_format(make_tokenizer(**kwargs), DataOptions()).fingerprint)

    assert sign() == sign()
    assert len({sign(), sign(bos=True), sign(plain=["x1"]), sign(kind="metaspace"), sign(template=None)}) == 5


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for %}", "not valid Jinja .line 1"),
        ("hello", "does not render a plain chat"),
        (None, "Did you mean chatml"),
    ],
)
def test_a_bad_template_is_explained(tmp_path, template, message):
    (tmp_path / "t.jinja").write_text(template or "")
    with pytest.raises(UserError, match=message):
        make_chat_format(
            make_tokenizer(), DataOptions(sample_format=str(tmp_path / "t.jinja") if template else "chatm")
        )


def test_a_folder_without_a_tokenizer_is_explained(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        load_chat_format(str(tmp_path / "missing"), DataOptions())
    with pytest.raises(UserError, match="--tokenizer_path"):
        load_chat_format(str(tmp_path), DataOptions())
    LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="--tokenizer_path"):
        load_chat_format(str(tmp_path), DataOptions())
