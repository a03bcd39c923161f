"""The runs that gpu_check.py compares with the plain path, in its parts."""

from typing import Any, NamedTuple

import torch

import decide
import distill
import dpo
import draft

EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {"num_hidden_layers": 4},
    "qwen3, wide": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},  # as an 8B's attention is
    "mistral": {"sliding_window": 100},
    "gemma2": {"sliding_window": 100, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 5.0},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "sliding_window": 100},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
FLASH, FLEX = {"attn_impl": "flash_attention_2"}, {"attn_impl": "flex_attention", "batching": "tree"}
LORA = {"lora": True, "lora_r": 16, "lora_dropout": 0, "lora_init": "standard"}
DRAFT = {"script": draft, "acceptance_tokens": 8, "acceptance_prompts": 1, "eval_steps": 2, "num_train_epochs": 1}
# Many of a scorer's gradients cancel to rounding errors, which Adam's first update would blow up to the full rate.
SCORER = {"script": decide, "num_options": 3, "learning_rate": 1e-4}


class Check(NamedTuple):
    name: str
    family: str
    both: dict[str, Any]  # options of the plain runs and of the fast one
    fast: dict[str, Any]  # of the fast one alone. With `save_steps`, its second step comes from a resumed run
    runs_on_cpu: bool = False
    rows: str = "short"
    kernel: str | None = None  # that the run must choose by itself


SAVED, LOW_BIT = {"save_steps": 1}, {"load_in_4bit": True, "optim": "adamw_8bit"}
LONG = {"max_length": 8192, "micro_batch_tokens": 16_384}
EAGLE3 = DRAFT | {"method": "eagle3", "taps": "1,2,3", "num_draft_positions": 3}
DFLASH = DRAFT | {"method": "dflash", "taps": "1,3", "draft_layers": 2}
CHECKS = {
    "defaults": [Check("defaults", "llama", {}, {}, True), Check("packed rows", "llama", {}, {"batching": "packed"})],
    "attention": [
        Check("flash by branches, with a window", "mistral", {}, FLASH | {"batching": "tree"}),
        Check("flash on packed rows, with a window", "mistral", {}, FLASH | {"batching": "packed"}),
        Check("FlexAttention, with a window", "mistral", {}, FLEX),
        Check("FlexAttention, soft-capped", "gemma2", {}, FLEX),
        Check("FlexAttention, with sinks", "gpt_oss", {}, FLEX),
        Check("blockwise SDPA", "mistral", {}, {"attn_impl": "sdpa", "batching": "tree"}),
    ],
    "layers": [
        Check("Liger, soft-capped", "gemma2", {}, {"liger": "on"}),
        Check("a mixture of experts", "qwen3_moe", {}, {}),
        Check("LoRA on experts", "qwen3_moe", LORA, {}),
        Check("fp16", "llama", {"dtype": "fp16"}, {}),
        Check("DoRA", "llama", LORA | {"use_dora": True}, {}),
    ],
    "long": [
        # From 32,768 heads in a micro-batch on, q_norm and k_norm take Liger's block kernels.
        Check("cuDNN, and Liger's block norms", "qwen3, wide", LONG, {}, rows="long", kernel="cudnn"),
        Check("FlexAttention, by its cost", "qwen3, wide", LONG, {}, rows="deep", kernel="flex"),
    ],
    "hybrid": [Check("a hybrid", "qwen3_5_text", {}, {})],  # flash-linear-attention compiles for minutes
    "compiled": [Check("compiled", "llama", LORA, {"compile": True, "liger": "off"})],
    "memory": [
        Check(
            "offload, recomputing", "llama", {}, SAVED | {"cpu_offload": "on", "activation_checkpointing": "on"}, True
        ),
        Check("MLPs in tiles", "llama", LORA, {"tiled_mlp": "on"}),
        Check("inputs on the host", "llama", {}, {"activation_offloading": "on"}),
        Check("OLoRA, resharded", "llama", LORA | {"lora_init": "olora"}, {"reshard": "on"}),
        Check("4-bit base, 8-bit Adam", "llama", LORA | LOW_BIT, SAVED | {"reshard": torch.__version__ >= "2.12"}),
        Check("4-bit experts", "gpt_oss", LORA | {"load_in_4bit": True}, {}),
        Check("deterministic, a snapshot", "llama", {}, SAVED | {"deterministic": True, "memory_snapshot_step": 1}),
    ],
    "drafts": [
        Check("EAGLE-3", "qwen3", EAGLE3, SAVED, True),
        Check("DFlash", "qwen3", DFLASH, {}),
        Check("Domino", "qwen3", DFLASH | {"method": "domino"}, {}),
        Check("EAGLE-1", "qwen3", DRAFT | {"method": "eagle", "feature_noise": 0}, {}),
        Check("Medusa", "qwen3", DRAFT | {"method": "medusa"}, {}),
        Check("a standalone draft", "qwen3", DRAFT | {"method": "standalone"}, {}),
        Check("DFlash-LoRA", "qwen3", DRAFT | {"method": "dflash_lora", "lora_dropout": 0}, {}),
    ],
    "scripts": [
        Check("DPO", "llama", {"script": dpo}, SAVED),
        Check("distillation", "llama", {"script": distill}, {}),
        Check("a scorer, split groups", "llama", SCORER, {"micro_batch_tokens": 160}, True),
    ],
}
