"""Each draft method's defaults: of training options, and of every draft setting that it takes."""

from typing import Any

_DFLASH = {
    "learning_rate": 6e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.04, "num_train_epochs": 6,
    "losses": ("ce",), "lookahead": None, "taps": (), "draft_layers": 5, "draft_config": {},
    "block_size": 16, "num_anchors": 512, "loss_decay_gamma": None, "mask_token": None,
}  # fmt: skip
DEFAULTS: dict[str, dict[str, Any]] = {
    "standalone": {
        "learning_rate": 1e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.03,
        "losses": ("tvd",), "lookahead": 4, "draft_layers": 2, "draft_config": {}, "draft_random_init": False,
        "freeze_embeddings": False, "swap_vocabulary": False,
    },
    "eagle3": {
        "learning_rate": 1e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.015, "max_grad_norm": 0.5,
        "num_train_epochs": 10, "lora": False, "lora_r": 64, "lora_alpha": 16, "lora_dropout": 0.0,
        "losses": ("soft_ce",), "lookahead": 3, "taps": (), "num_draft_positions": 7, "position_decay": 0.8,
        "draft_vocab_size": None, "draft_config": {}, "draft_only_steps": 0, "preservation_weight": 0.1,
        "freeze_embeddings": False,
    },
    "dflash": _DFLASH,
    "eagle": {
        "learning_rate": 3e-5, "adam_beta2": 0.95, "max_grad_norm": 0.5, "warmup_steps": 2000, "num_train_epochs": 20,
        "losses": ("regression", "soft_ce=0.1"), "lookahead": 3, "draft_layers": 1,
        "draft_config": {}, "feature_noise": 0.1, "gaussian_noise": False,
    },
    "medusa": {
        "learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_ratio": 0.1, "num_train_epochs": 2,
        "losses": ("ce",), "lookahead": None, "draft_layers": 1, "num_draft_positions": 3,
        "position_decay": 1.0,
    },
    "domino": _DFLASH | {"num_anchors": 256, "base_loss_start": 1.0, "base_loss_span": 1.0},
    "dflash_lora": {
        "learning_rate": 2e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.04, "num_train_epochs": 3,
        "lora": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05,
        "lora_target_modules": ("q_proj", "k_proj", "v_proj", "o_proj"), "losses": ("ce",), "lookahead": None,
        "block_size": 16, "loss_decay_gamma": 0.0, "mask_token": None, "context_len": 0,
    },
}  # fmt: skip
