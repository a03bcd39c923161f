"""What a forked process finds imported."""

import gc
import importlib
import logging

MODULES = (
    "sft", "dpo", "grpo", "distill", "draft", "decide", "infer", "support.runs", "support.watchers", "support.groups",
    "torch.distributed.run", "peft.tuners.lora.bnb", "transformers.models.llama.modeling_llama", "matplotlib.figure",
)  # fmt: skip

gc.disable()  # a full collection takes half a second once torch is imported, unless it may skip all that
logging.disable(logging.WARNING)  # the scripts quieten bitsandbytes before anything imports it
for name in MODULES:
    importlib.import_module(name)
logging.disable(logging.NOTSET)
gc.freeze()
gc.set_threshold(100_000)
gc.enable()
