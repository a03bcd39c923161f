"""Independent programs load our exports and agree with them. `make interop` runs this, in its own environment."""

import json
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import plain, tiny, toy
from support.runs import read_weights
from support.toy import load

from shardtune.data.sample import Sample
from shardtune.drafts.decode import Decoder
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.target import CachedModel
from shardtune.options.parse import parse_options, spell_options

LLAMA_CPP = Path(sys.prefix) / "llama.cpp"
DECODER = LLAMA_CPP / "build/bin/llama-speculative-simple"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [int(token) for token in torch.randint(0, 40, (24,), generator=torch.Generator().manual_seed(0))]


@pytest.fixture(scope="module")
def target(models):
    return models("llama", num_hidden_layers=8)


@pytest.fixture(scope="module")
def export(train, target):
    """A few large steps make every weight matter. The taps are not the usual ones."""

    def run(method, **settings):
        settings |= {"model_name_or_path": target, "num_train_epochs": 3, "learning_rate": 0.05, "acceptance_steps": 0}
        return train(script="draft", method=method, **toy.SHAPES[method] | settings).folder / "final"

    return run


@pytest.fixture(scope="module")
def states(target):
    with torch.no_grad():
        return plain.load(target)(input_ids=torch.tensor([TOKENS]), output_hidden_states=True).hidden_states


@torch.no_grad()
def propose(target, folder, length, count, change=lambda draft: None):
    """Return our logits for the tokens after the first `length`, with the true ones fed back."""
    served, draft = load(target, folder)
    change(draft)
    seen, states = [], CachedModel(served, draft.taps).feed(TOKENS[: length - 1])[1]
    pick = lambda logits: seen.append(logits[logits.isfinite()]) or TOKENS[length + len(seen) - 1]  # noqa: E731
    draft.start_decoding()(TOKENS[:length], states, count, pick)
    return torch.stack(seen)


def assert_agree(theirs, ours):
    assert ours.std() > 0.3
    torch.testing.assert_close(theirs, ours, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_dflash_package(export, target, states):
    from dflash.model import DFlashDraftModel, extract_context_feature

    folder, model = export("dflash", taps="2,7"), plain.load(target)
    theirs = DFlashDraftModel.from_pretrained(folder).eval()
    block = model.get_input_embeddings()(torch.tensor([[TOKENS[15], *[theirs.mask_token_id] * 3]]))
    context = extract_context_feature(states, theirs.target_layer_ids)[:, :15]
    hidden = theirs(position_ids=torch.arange(19)[None], noise_embedding=block, target_hidden=context)
    assert_agree(model.lm_head(hidden[0, 1:]), propose(target, folder, 16, 3))


@torch.no_grad()
def test_speculators(export, target, states):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    folder, seen = export("eagle3", taps="1,3,7"), []
    config = transformers.LlamaConfig.from_pretrained(folder, attn_implementation="eager")
    taps = config.eagle_aux_hidden_state_layer_ids
    settings = {"draft_vocab_size": config.draft_vocab_size, "norm_before_residual": False}
    theirs = Eagle3DraftModel(Eagle3SpeculatorConfig(transformer_layer_config=config, **settings)).eval()
    weights = {name.replace("midlayer.", "layers.0."): weight for name, weight in read_weights(folder).items()}
    weights["embed_tokens.weight"] = read_weights(target)["model.embed_tokens.weight"]
    missing, unexpected = theirs.load_state_dict(weights, strict=False)
    assert all(name.startswith("verifier_") for name in missing) and not unexpected
    theirs.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits[0, 14]))
    features, following = torch.cat([states[tap] for tap in taps], -1)[:, :-1], torch.tensor([TOKENS[1:]])
    theirs(features, following, torch.zeros_like(following), ttt_steps=3)
    assert_agree(torch.stack(seen), propose(target, folder, 16, 3))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@torch.no_grad()
def test_the_benchmark_decodes_speculators_own_draft_as_it_trains(export, target, states, method):
    from benchmarks import draft_peer

    folder, seen = export(method, taps="1,3,7"), []
    settings = toy.SHAPES[method] | {"method": method, "taps": "1,3,7", "losses": "soft_ce"}
    settings |= {"loss_decay_gamma": 2.5} if method == "dflash" else {}
    options = parse_options(
        DraftOptions, spell_options(settings | {"model_name_or_path": target, "train_dataset": "x"})
    )
    theirs, arguments = draft_peer.build_peer(options, folder)
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.add_(0.2 * torch.randn_like(weight))
    found = {"taps": torch.cat([states[tap][0] for tap in (1, 3, 7)], -1), "final": states[-1][0]}
    dumps = types.SimpleNamespace(taps=(1, 3, 7), fetch=lambda _: [found])
    sample = Sample(np.array(TOKENS), np.arange(len(TOKENS)) == 15)  # so DFlash has one anchor
    theirs.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits[0]))
    theirs(**draft_peer.collate([sample], dumps, torch.float32, method == "eagle3"), **arguments)
    expected = torch.stack(seen)[:, 14] if method == "eagle3" else seen[0][1:4]
    assert_agree(expected, propose(target, folder, 16, 3, lambda own: draft_peer.become_peer(own, theirs.state_dict())))


@torch.no_grad()
def test_modelopts_medusa(export, target):
    import modelopt.torch.speculative as speculative

    folder = export("medusa", draft_layers=2)
    theirs = speculative.convert(plain.load(target), [("medusa", {"medusa_num_heads": 3, "medusa_num_layers": 2})])
    weights = {
        re.sub(r"lm_heads\.(\d)", r"\1.2", re.sub(r"blocks\.(\d)\.layers\.(\d)", r"\1.\2.linear", name)): weight
        for name, weight in read_weights(folder).items()
    }
    theirs.medusa_heads.load_state_dict(weights)
    logits = torch.stack(theirs(input_ids=torch.tensor([TOKENS])).medusa_logits)
    assert_agree(logits[:, 0, 14], propose(target, folder, 16, 3))


@torch.no_grad()
def test_modelopts_domino(export, target, states):
    import modelopt.torch.speculative as speculative

    folder, model = export("domino", taps="2,7", draft_layers=2), plain.load(target)
    config = json.loads((folder / "config.json").read_text())
    own = config["dflash_config"]
    shape = {key: value for key, value in config.items() if key.startswith(("num_", "rope_", "head_", "inter", "rms_"))}
    settings = {"dflash_block_size": 4, "dflash_mask_token_id": own["mask_token_id"], "dflash_use_torch_compile": False}
    theirs = speculative.convert(model, [("dflash", settings | {"dflash_architecture_config": shape | own})]).eval()
    theirs.dflash_module.load_state_dict(read_weights(folder))
    block = model.get_input_embeddings()(torch.tensor([[TOKENS[15], *[own["mask_token_id"]] * 3]]))
    context = torch.cat([states[layer + 1] for layer in own["target_layer_ids"]], -1)[:, :15]
    hidden = theirs.dflash_module(block, context, torch.arange(19)[None])
    logits = theirs._apply_domino_head(hidden, model.lm_head(hidden), torch.tensor([TOKENS]), torch.tensor([[15]]), 1)
    assert_agree(logits[0, :3], propose(target, folder, 16, 3))


def convert(folder, *flags):
    words = [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outtype=f32", *flags]
    done = subprocess.run([*words, f"--outfile={folder}.gguf"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return f"{folder}.gguf"


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    """The toy language in a real tokenizer's words: llama.cpp's converter takes only tokenizers that it knows."""
    folder, tokenizer = tmp_path_factory.mktemp("toy"), transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [{"txt": "".join(f" {letter}" for letter in row["txt"])} for row in toy.ROWS]
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "hidden_size": 64, "head_dim": 16}
    target = toy.train_target(folder / "target", tokenizer, rows, **sizes)
    return target, convert(target), tiny.write_rows(folder / "rows.jsonl", rows), rows


@pytest.mark.parametrize(
    ("method", "kind", "steps"), [("standalone", "simple", 14), ("eagle3", "eagle3", 6), ("dflash", "dflash", 36)]
)
def test_llama_cpp_accepts_what_we_do_in_every_round(train, language, method, kind, steps):
    """The drafts are half trained, so that a draft which is read a little wrongly would get another count."""
    target, target_file, path, rows = language
    settings = {"model_name_or_path": target, "train_dataset": path, "max_steps": steps, "global_batch_size": 4}
    settings |= toy.SHAPES[method] | {"acceptance_steps": 0, "num_train_epochs": 9, "lr_scheduler_type": "constant"}
    folder = (
        train(script="draft", method=method, **settings | ({"losses": "ce"} if method == "standalone" else {})).folder
        / "final"
    )
    draft_file = convert(folder, *([] if kind == "simple" else [f"--target-model-dir={target}"]))
    (served, draft), accepted = load(target, folder), []
    for row in rows[::7]:
        prompt = served.tokenizer.encode(row["txt"])[:12]
        reply, rounds = Decoder(served, [], 20).decode(prompt, draft, 3)
        flags = f"-t 1 -c 256 -v --temp 0 --spec-type draft-{kind} --spec-draft-n-max 3 --spec-draft-p-min 0"
        flags += " -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 -n 28"  # it drafts less near its last token, so give it more
        # It starts drafting after the prompt, where we start after the target's first token.
        words = [
            "-m",
            target_file,
            "-md",
            draft_file,
            "-p",
            served.tokenizer.decode(prompt + reply[:1]),
            *flags.split(),
        ]
        done = subprocess.run([DECODER, *words], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)
        assert done.returncode == 0 and served.tokenizer.decode(prompt + reply) in done.stdout, done.stderr[-2000:]
        assert [int(count) for count in re.findall(r"accepted (\d)/", done.stderr)][: len(rounds)] == rounds
        accepted += rounds
    assert 0.15 < sum(accepted) / len(accepted) / 3 < 0.9


def test_llama_cpp_runs_a_merged_fine_tune(train, language, tmp_path):
    """The fine-tune turns the language round, so the base model would say something else."""
    target, _, _, rows = language
    turned = [{"txt": "".join(f" {letter}" for letter in row["txt"].split()[::-1])} for row in rows]
    settings = {"train_dataset": tiny.write_rows(tmp_path / "turned.jsonl", turned), "num_train_epochs": 15}
    run = train(model_name_or_path=target, lora=True, lora_r=16, save_merged=True, save_steps=0, **settings)
    words = [DECODER.with_name("llama-simple"), "-m", convert(run.folder / "merged"), "-n", "8", turned[0]["txt"][:20]]
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == 0 and turned[0]["txt"][:36] in done.stdout, done.stdout + done.stderr[-2000:]
