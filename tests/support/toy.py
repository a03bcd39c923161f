"""A predictable language, a tiny target that has learnt it, and settings under which each draft learns it too."""

import torch
import transformers

from shardtune.drafts.export import load_draft
from shardtune.drafts.target import load_served_target
from shardtune.inference.load import ServingOptions
from support import tiny

# Each letter occurs twice, before different ones. So two letters decide the next, and one leaves it open.
CYCLE = "abcdefghijklm" + "afkchmejbgldi"
ROWS = [{"txt": (CYCLE * 3)[start : start + 44]} for start in range(len(CYCLE))]
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "head_dim": 12,
    "tie_word_embeddings": False,
}
# Small drafts of each kind, for a target of at least four layers.
SHAPES = {
    "standalone": {"draft_layers": 1},
    "eagle3": {"taps": "1,2,3", "num_draft_positions": 3, "draft_vocab_size": 40},
    "dflash": {"taps": "1,3", "draft_layers": 2, "block_size": 4, "num_anchors": 12},
    "eagle": {"feature_noise": 0},
    "medusa": {},
    "domino": {"taps": "1,3", "draft_layers": 1, "block_size": 4, "num_anchors": 12,
               "draft_config": {"gru_hidden_dim": 16, "emb_dim": 8}},
    "dflash_lora": {"block_size": 4, "min_completion_tokens": 1},
}  # fmt: skip


def train_target(folder, tokenizer=None, rows=ROWS, **sizes):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.SIZES | SIZES | sizes))
    tokenizer = tokenizer or tiny.make_tokenizer()
    token_ids = torch.tensor([tokenizer.encode(row["txt"]) for row in rows])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        model(input_ids=(batch := token_ids[torch.randperm(len(ROWS))[:6]]), labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(target, draft):
    """Return a target and a draft, as infer.py speculate loads them."""
    served = load_served_target(ServingOptions(model_name_or_path=str(target)))
    return served, load_draft(str(draft), served)
