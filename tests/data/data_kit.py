"""Tiny real tokenizers, and short ways to write chats and read back their labels."""

import itertools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from shardtune.data.encode import RowEncoder
from shardtune.data.load import load_datasets
from shardtune.data.sample import unpack
from shardtune.data.tally import Tally
from shardtune.data.tokenizer import make_chat_format
from shardtune.files.rows import Row
from shardtune.options.data import DataOptions, DatasetOptions
from shardtune.world import World

CORPUS = ["the user asks and the assistant answers\n\nthe system is there\n\n  hello there: hello"] * 4
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), plain=(), kind="bytes", bos=False):
    """`kind` is bytes (as GPT-2), metaspace (a space before the first word only) or prepend (after every token)."""
    backend = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else [*map(chr, range(32, 127)), "\n"]
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind != "bytes":
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 40, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **extra):
    return {"role": "assistant", "content": content, **extra}


def chat(*texts):
    return [(user, assistant)[index % 2](text) for index, text in enumerate(texts)]


def tool(name, *fields):
    properties = {field: {"type": "string", "description": field} for field in fields}
    parameters = {"type": "object", "properties": properties, "required": list(fields)}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def call(name, arguments, number=0):
    return {"type": "function", "id": f"call0000{number}", "function": {"name": name, "arguments": arguments}}


class Labeller:
    def __init__(self, tokenizer=None, protected=False, **options):
        self.tokenizer, self.options = tokenizer or make_tokenizer(), DataOptions(**options)
        self.options.check()
        self.format, self.tally = make_chat_format(self.tokenizer, self.options), Tally()
        self.encoder = RowEncoder(self.format.text, self.format.template, self.options, protected, takes_weights=True)

    def __call__(self, messages=None, **fields):
        row = Row(0, "rows.jsonl, line 1", fields | ({"messages": messages} if messages else {}))
        rows = self.encoder.encode_row(row, self.tally)
        return [sample for tokens in rows for sample in unpack(tokens, bool(self.options.mask_mode))]

    def decode(self, ids):
        return self.tokenizer.decode([int(token) for token in ids], clean_up_tokenization_spaces=False)

    def replies(self, samples):
        return [self.decode(reply) for _, reply in split_turns(samples)]

    def served(self, messages, tools=None, **kwargs):
        text = self.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False, **kwargs)
        return self.tokenizer.encode(text, add_special_tokens=False)


def split_turns(samples):
    """Return (context, labels) for every run of labels."""
    turns = []
    for sample in samples:
        assert not sample.trained[0] and sample.trained[-1]
        ids, start = sample.input_ids.tolist(), 0
        for trained, run in itertools.groupby(sample.trained):
            end = start + len(list(run))
            if trained:
                turns.append((ids[:start], ids[start:end]))
            start = end
    return turns


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_chats(path, count, prefix="q"):
    return write_rows(path, [{"messages": chat(f"{prefix}{n}", f"answer {n}")} for n in range(count)])


def load(*paths, tokenizer=None, password=None, world=None, takes_weights=False, **options):
    chosen = DatasetOptions(train_dataset=tuple(map(str, paths)), **options)
    chosen.check()
    chat_format = make_chat_format(tokenizer or make_tokenizer(), chosen, takes_weights)
    return load_datasets(chosen, chat_format, password, world or World())


def as_lists(samples):
    return [(sample.input_ids.tolist(), sample.trained.tolist()) for sample in samples]


def all_rows(dataset):
    return [as_lists(dataset.samples(row)) for row in range(len(dataset))]
