"""The table of TRL's, axolotl's and LLaMA-Factory's options. It feeds `convert`, the errors and the manual.

A key holds names, separated by spaces and with * for any text. Its rule is our option's name, for the same value; an
Advice; a function that returns one; or a mapping from values (* for any other) to rules.
A name that the others take from transformers stands under TRL. TRL's are accepted where their Advice is exact.
Each trainer has four blocks: plain renames, translations, what is not supported, and what is automatic here.
"""

import fnmatch
from typing import Any

from shardtune.options import other_adapters as adapters
from shardtune.options import other_datasets as datasets
from shardtune.options import translations as translate
from shardtune.options.config_file import TRUTH
from shardtune.options.translations import NOTHING, Advice, Given, automatic, other_job, unsupported, write

_OTHER_JOB = other_job()
_PACKING = {
    "false": NOTHING,
    "*": automatic("A step counts rows here, not packs, and so is smaller: see global_batch_size"),
}
_TEMPLATES = {"chatml": write(sample_format="chatml"), "*": translate.template_name}
_NEAREST_8BIT = write("That is the nearest", optim="adamw_8bit")
_OPTIM = {
    "adamw_torch": write(optim="adamw"), "adamw_torch_fused": write(optim="adamw"),
    "adamw_bnb_8bit": write(optim="adamw_8bit"), "paged_adamw_32bit": write("It is not paged", optim="adamw"),
    "adamw_torch_8bit": _NEAREST_8BIT, "adamw_torch_4bit": _NEAREST_8BIT, "paged_adamw_8bit": _NEAREST_8BIT,
}  # fmt: skip
_GRPO_LOSS = unsupported("grpo.py weighs the tokens of a step alike, as dapo does. Its loss stands in the script")
_DPO = Advice(defaults={"loss_type": "dpo"})  # another option may name a kind of it
_LOSSES = {name: write(loss_type=name) for name in ("dpo", "sigmoid", "ipo", "simpo", "orpo", "kto")}


def _switch(remark: str = "", **settings: Any) -> dict[str, Advice]:
    return {"true": Advice(settings, remark), "false": NOTHING}


def _recipe(title: str) -> dict[str, Advice]:
    return {"false": NOTHING, "0": NOTHING, "*": unsupported(f"docs/recipes.md has the edit, under {title}")}


TABLE: dict[str, dict[str, Any]] = {
    "TRL": {
        "model_revision": "revision", "dataset_streaming": "streaming", "dataset_num_proc": "num_proc",
        "max_seq_length": "max_length", "target_modules": "lora_target_modules",
        "modules_to_save": "lora_modules_to_save", "evaluation_strategy": "eval_strategy",
        "load_best_model_at_end": "keep_best", "full_determinism": "deterministic",
        "cpo_alpha rpo_alpha": "sft_weight", "teacher_model_revision": "teacher_revision",
        "max_completion_length": "max_new_tokens",

        "router_aux_loss_coef": lambda value, _: write(config_overrides={"router_aux_loss_coef": float(value)}),
        "resume_from_checkpoint": translate.resume,
        "reward_funcs": translate.rewards,
        "dataset_name": datasets.named,
        "datasets": datasets.listed,
        "dataset_config dataset_train_split dataset_test_split": datasets.part_of_name,
        "test_split_size": translate.held_out,
        "dataset_text_field": {"text": NOTHING, "*": lambda value, _: write(columns={"text": value})},
        "chat_template_path": translate.template_path,
        "completion_only_loss": {"true": NOTHING, "false": translate.whole_rows},
        "assistant_only_loss": {"true": NOTHING,
                                "false": write("TRL would still mask a prompt column", no_mask="true")},
        "use_peft": {"true": adapters.use_peft, "false": write(lora="false")},
        "bf16": {"auto": NOTHING, "true": write(dtype="bf16"), "false": translate.no_bf16},
        "torch_dtype": {"auto": NOTHING, "*": translate.dtype},
        "attn_implementation": {"flash_attention_2": "attn_impl", "flex_attention": "attn_impl", "sdpa": "attn_impl",
                                "eager": "attn_impl", "*": automatic()},
        "gradient_checkpointing": {"true": write(activation_checkpointing="on"),
                                   "false": write(activation_checkpointing="off"),
                                   "*": write("Nothing is offloaded", activation_checkpointing="on")},
        "use_liger_kernel": {"true": write(liger="on"), "false": write(liger="off")},
        "torch_compile": {"auto": NOTHING, "*": "compile"},
        "fsdp_config": translate.fsdp_config,
        "metric_for_best_model": {"loss": NOTHING, "eval_loss": NOTHING,
                                  "*": lambda value, _: write("Use its name in metrics.jsonl", best_metric=value)},
        "loss_type": {**_LOSSES, "nll": NOTHING, "chunked_nll": NOTHING, "dft": _recipe("DFT"), "*": _OTHER_JOB,
                      "dapo": NOTHING, **dict.fromkeys(("grpo", "bnpo", "dr_grpo"), _GRPO_LOSS)},
        "beta": translate.beta,
        "temperature": translate.temperature,

        "adam_epsilon": lambda value, _: NOTHING if float(value) == 1e-8 else unsupported("It is 1e-8"),
        "label_smoothing_factor": _recipe("Label smoothing"),
        "load_in_8bit": {"false": NOTHING, "*": unsupported("load_in_4bit takes less memory")},
        "bnb_4bit_quant_type": {"nf4": NOTHING},
        "lora_task_type": {"causal_lm": NOTHING, "*": _OTHER_JOB},
        "truncation_mode": {"keep_start": NOTHING},
        "disable_dropout": {"true": NOTHING},
        "hub_token": unsupported("Set the variable HF_TOKEN"),
        "hub_strategy": {"end": NOTHING, "*": unsupported("push_to_hub uploads the result, at the end")},
        "data_seed": unsupported("seed decides the order of the rows too"),
        "parallelism_config": unsupported("See cp_size and shard_size"),
        "lmbda seq_kd": {"0.0": NOTHING, "false": NOTHING, "*": unsupported("The student learns on the data's text")},
        "use_cpu": {"false": NOTHING, "*": unsupported("Set the variable CUDA_VISIBLE_DEVICES to nothing")},
        "scale_rewards": {"true": NOTHING, "group": NOTHING, "*": unsupported("The advantages stand in grpo.py")},
        "top_p num_iterations repetition_penalty": {"1": NOTHING, "1.0": NOTHING},
        "env": unsupported("Set its variables in the shell"),
        "save_only_model use_bnb_nested_quant neftune_noise_alpha mask_truncated_completions sync_ref_model top_k": {
            "false": NOTHING},

        "packing padding_free": _PACKING,
        "do_train": {"true": NOTHING, "*": _OTHER_JOB},
        "use_vllm vllm*": {"false": NOTHING, "*": automatic("grpo.py samples from the model that it trains")},
        "logging_strategy": {"steps": NOTHING, "*": automatic()},
        "deepspeed fsdp fsdp_*": automatic(),
        "*_full_eval bnb_4bit_compute_dtype": automatic("dtype decides it"),
        "logging_dir": automatic("Logs go into output_dir"),
        "do_eval greater_is_better *_checkpointing_kwargs packing_strategy eval_packing pad_token "
        "pad_to_multiple_of shuffle_dataset group_by_length remove_unused_columns average_tokens_across_devices "
        "auto_find_batch_size liger_* dataloader_* ddp* local_rank tf32 use_cache bnb_4bit_quant_storage "
        "precompute_ref_* logging_first_step log_* save_safetensors eval_accumulation_steps": automatic(),
    },
    "axolotl": {
        "base_model": "model_name_or_path", "revision_of_model": "revision", "tokenizer_config": "tokenizer_path",
        "model_config overrides_of_model_config": "config_overrides", "chat_template_kwargs": "template_kwargs",
        "dataset_processes": "num_proc", "excess_length_strategy": "overlong", "lora_model_dir": "init_adapter",
        "eval_batch_size": "per_device_eval_batch_size", "dataset_exact_deduplication": "deduplicate",
        "default_system_message": "system_prompt", "quantize_moe_experts": "quantize_experts",
        "context_parallel_size sequence_parallel_degree": "cp_size", "wandb_name mlflow_run_name": "run_name",
        "num_generation_samples": "eval_generations", "rl_beta dpo_beta orpo_alpha": "beta",
        "dpo_label_smoothing": "label_smoothing", "kto_desirable_weight": "desirable_weight",
        "kto_undesirable_weight": "undesirable_weight", "kd_temperature": "temperature",

        "pretraining_dataset": datasets.streamed,
        "test_datasets": datasets.tested,
        "roles_to_train": {"assistant": NOTHING, "gpt": NOTHING, "gpt,assistant": NOTHING, "assistant,gpt": NOTHING,
                           "*": unsupported("The assistant's turns are trained, or every token under no_mask")},
        "num_epochs": translate.epochs,
        "val_set_size": translate.held_out,
        "chat_template": {**_TEMPLATES, "tokenizer_default": NOTHING, "jinja": NOTHING},
        "chat_template_jinja": translate.template_text,
        "special_tokens": translate.special_tokens,
        "tokens": translate.tokens,
        "train_on_inputs": _switch(no_mask="true"),
        "sequence_len": lambda value, _: Advice({"max_length": value}, defaults={"overlong": "drop"}),
        "micro_batch_size": lambda value, _: Advice({"per_device_train_batch_size": value},
                                                    defaults={"gradient_accumulation_steps": "1"}),
        "batch_size": translate.batch_size,
        "lr_scheduler": {"cosine": translate.cosine, "*": "lr_scheduler_type"},
        "cosine_min_lr_ratio": translate.cosine_floor,
        "optimizer": {**_OPTIM, "*": "optim"},
        "adapter": {"lora": adapters.axolotl_lora, "qlora": adapters.axolotl_lora, "*": _OTHER_JOB},
        "peft_use_dora": adapters.unless_adapter("use_dora"), "peft_use_rslora": adapters.unless_adapter("use_rslora"),
        "peft_init_lora_weights": {"true": write(lora_init="standard"), "*": "lora_init"},
        "peft_trainable_token_indices": unsupported("Name the tokens themselves as lora_tokens"),
        "bfloat16": _switch(dtype="bf16"), "float16": _switch(dtype="fp16"), "float32": _switch(dtype="fp32"),
        "evals_per_epoch": translate.evals_per_epoch,
        "saves_per_epoch": {"1": write(save_strategy="epoch"), "0": NOTHING,
                            "*": write("For more checkpoints, give save_steps instead", save_strategy="epoch")},
        "auto_resume_from_checkpoints": _switch(resume="true"),
        "use_tensorboard use_mlflow use_wandb": translate.trackers,
        "rl": {**_LOSSES, "dpo": _DPO, "grpo": NOTHING, "*": _OTHER_JOB},
        "dpo_loss_type": {**_LOSSES, "*": _OTHER_JOB},
        "dpo_norm_loss": _switch(length_normalize="true"),
        "kd_trainer": {"false": NOTHING, "*": automatic("The teacher runs beside the student, in distill.py")},
        "kd_alpha kd_ce_alpha": translate.kd_weights,

        "loraplus_lr_ratio": _recipe("LoRA+"),
        "use_dft": _recipe("DFT"),
        "wandb_entity wandb_mode": unsupported("Set the variable of that name, in capitals"),
        "reward_model process_reward_model diffusion* reinit_weights": {"false": NOTHING, "*": _OTHER_JOB},
        "trl": unsupported("Its options belong at the top level"),
        "dp_replicate_size": {"1": NOTHING, "*": unsupported("shard_size says over how many ranks to shard")},
        "profiler_steps": unsupported("profile_step names one step"),
        "bos_token use_mora gptq": {"false": NOTHING},
        "train_on_eos train_on_eot": {"turn": NOTHING},
        "tensor_parallel_size expert_parallel_size": {"1": NOTHING},

        "sample_packing": _PACKING,
        "plugins": automatic("Fused kernels are built in; any other plugin has no counterpart"),
        "*sample_packing* batch_flattening pad_to_sequence_len *_attention flash_attn* *_kernel *cross_entropy "
        "use_*kernels use_*moe experts_implementation device_map low_cpu_mem_usage "
        "model_type tokenizer_type eot_tokens dataset_prepared_path shuffle_merged_datasets lora_fan_in_fan_out "
        "dp_shard_size strict processor_type skip_prepare_dataset lora_target_linear generate_samples *_attn_impl "
        "flex_attn_* experimental_skip_move_to_device hf_use_auth_token gpu_memory_limit": automatic(),
    },
    "LLaMA-Factory": {
        "preprocessing_num_workers": "num_proc", "cutoff_len": "max_length", "default_system": "system_prompt",
        "additional_target": "lora_modules_to_save", "early_stopping_steps": "early_stopping_patience",
        "pref_beta": "beta", "kto_chosen_weight": "desirable_weight",
        "kto_rejected_weight": "undesirable_weight", "media_dir": "image_folder",

        "dataset": datasets.registered,
        "lora_rank": adapters.unless_adapter("lora_r"),
        "adapter_name_or_path": adapters.factory_adapter,
        "add_tokens add_special_tokens": translate.factory_tokens,
        "pref_ftx": translate.sft_weight,
        "ref_model": lambda value, given: write(ref_model_name_or_path=given.get("ref_model_adapters") or value),
        "moe_aux_loss_coef": lambda value, _: write(config_overrides={"router_aux_loss_coef": float(value)}),
        "val_size": translate.held_out,
        "template": _TEMPLATES,
        "enable_thinking": lambda value, _: write(template_kwargs={"enable_thinking": TRUTH[value.lower()]}),
        "train_on_prompt": _switch(no_mask="true"),
        "mask_history": _switch(last_turn_only="true"),
        "use_muon": _switch(optim="muon"),
        "finetuning_type": {"lora": adapters.factory_lora, "full": NOTHING, "*": _OTHER_JOB,
                            "freeze": adapters.factory_freeze},
        "quantization_bit": {"4": write(load_in_4bit="true")},
        "lora_target": {"all": NOTHING, "*": adapters.layer_pattern},
        "pissa_init": _switch(lora_init="pissa"),
        "pure_bf16": _switch("Trained weights stay in fp32", dtype="bf16"),
        "disable_gradient_checkpointing": _switch(activation_checkpointing="off"),
        "stage": {"sft": NOTHING, "pt": NOTHING, "dpo": _DPO, "kto": _LOSSES["kto"], "*": _OTHER_JOB},
        "pref_loss": {**_LOSSES, "*": _OTHER_JOB},

        "use_dft_loss": _recipe("DFT"),
        "interleave_probs": unsupported("dataset_weights gives the passes over each dataset"),
        "image_max_pixels image_min_pixels": unsupported("Set the model's own limit, in processor_kwargs"),
        "freeze_vision_tower freeze_multi_modal_projector": {
            "true": automatic(), "*": unsupported("Name what trains in unfrozen_parameters or lora_target_modules")},
        "do_predict train_from_scratch export_dir": {"false": NOTHING, "*": _OTHER_JOB},

        "neat_packing": _PACKING,
        "dataset_dir overwrite_cache tokenized_path plot_loss compute_accuracy resize_vocab "
        "pissa_convert use_unsloth* enable_liger_kernel freeze_trainable_* freeze_extra_modules ref_model_adapters "
        "create_new_adapter preprocessing_batch_size include_*": automatic(),
    },
}  # fmt: skip
RULES = {name: (trainer, rule) for trainer in TABLE for names, rule in TABLE[trainer].items() for name in names.split()}

# Names that we have too. These translate a value that ours refuses.
OTHER_VALUES = {
    "optim": _OPTIM,
    "loss_type": {"sigmoid_norm": write(loss_type="dpo", length_normalize="true")},
    "dtype": translate.dtype,
    "warmup_steps": lambda value, _: write(warmup_ratio=value) if 0 < float(value) < 1 else None,
    **dict.fromkeys(("eval_steps", "save_steps", "logging_steps"), translate.share_of_run),
    "max_length": {"none": write("It fits the data, within the model's positions and the memory", max_length="auto")},
    "save_strategy": {"best": write(keep_best="true")},
}
# These take the same values, and mean something else. They count only where another trainer's config must change.
OTHER_MEANINGS: dict[str, Any] = {
    "max_steps": translate.max_steps,
    "num_train_epochs": translate.epochs,
    "warmup_steps": translate.warmup_steps,
    "warmup_ratio": translate.warmup_ratio,
    "overwrite_output_dir": {"true": unsupported("Here it would remove an earlier run's checkpoints and results")},
    "cache_dir": unsupported("Here it holds tokenised data; the variable HF_HOME says where models go"),
    "unfrozen_parameters": translate.unfrozen,
    "hub_model_id": translate.hub_model_id,
    "eval_dataset": datasets.registered_for_evaluation,
    "lora_target_modules": adapters.layer_pattern,
    "lora_dropout": adapters.dropout,
    **{name: adapters.unless_adapter(name) for name in ("lora_r", "lora_alpha", "use_rslora", "use_dora")},
}
# Our options that sft.py lacks, with the script that has each.
SCRIPT_OF = dict.fromkeys(
    ("loss_type", "beta", "simpo_gamma", "label_smoothing", "sft_weight", "desirable_weight", "undesirable_weight",
     "length_normalize", "ref_model_name_or_path", "ref_revision"), "dpo"
) | dict.fromkeys(
    ("teacher_model_name_or_path", "teacher_revision", "kl_weight", "kl_direction", "temperature"), "distill"
) | dict.fromkeys(
    ("reward", "reward_weights", "num_generations", "num_generations_eval", "max_new_tokens"), "grpo"
)  # fmt: skip


def look_up(name: str) -> tuple[str, Any] | None:
    """Return the trainer that has this option, and its rule."""
    return RULES.get(name) or next((RULES[key] for key in RULES if fnmatch.fnmatchcase(name, key)), None)


def list_defaults(given: Given, script: str) -> dict[str, str]:
    """Return, as our options, what the other trainer does where its config is silent and we would do otherwise."""
    trainer = translate.name_trainer(given)
    loss = {str(given.get(name)) for name in ("loss_type", "rl", "pref_loss", "dpo_loss_type")}
    defaults = {"gradient_accumulation_steps": "1", "report_to": "none"}
    if trainer == "axolotl":
        defaults |= {"per_device_train_batch_size": "1", "lr_scheduler_type": "cosine", "warmup_ratio": "0.03"}
        defaults |= {"max_length": "512", "overlong": "drop"} | translate.trackers("", given).defaults
    else:
        defaults |= {"per_device_train_batch_size": "8", "lr_scheduler_type": "linear", "warmup_ratio": "0"}
        defaults["num_train_epochs"] = "3"
    if trainer == "LLaMA-Factory":
        defaults |= {"learning_rate": "5e-5", "max_length": "2048"}
    if trainer == "TRL":
        defaults["learning_rate"] = "2e-5" if script == "sft" else "1e-6"
        if script == "distill":
            defaults |= {"kl_weight": "1", "kl_direction": "reverse"}
        elif script != "grpo" and "max_length" not in given:  # where null is no limit
            defaults["max_length"] = "1024"
    if "ipo" in loss:
        defaults["length_normalize"] = "true"
    if "simpo" in loss:
        defaults |= {"beta": "0.1", "sft_weight": "0" if trainer == "LLaMA-Factory" else "1"}
    return defaults


def apply_rule(rule: Any, value: Any, given: Given) -> Advice | None:
    """Return None for a value that the rule does not know."""
    if isinstance(rule, dict):
        text = str(value).lower()
        key = next((key for key in (text, str(TRUTH.get(text, "*")).lower(), "*") if key in rule), None)
        return apply_rule(rule[key], value, given) if key else None
    if isinstance(rule, str):
        return Advice({rule: value})
    try:
        return rule if isinstance(rule, Advice) else rule(value, given)
    except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError):  # its own trainer refuses it too
        return None
