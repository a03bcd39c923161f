"""The options of TRL, axolotl and LLaMA-Factory, and ours for them. This feeds both errors and docs/migrating.md.

Under each trainer stand its names, separated by spaces and with * for any text, and how their values translate:
our option's name, for the same value; an Advice; a function; or a mapping from values (* for any other) to those.
A name that the others take from transformers stands under TRL. TRL's are accepted where their Advice is exact.
"""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardtune.options.config_file import TRUTH
from shardtune.options.migrating import advice
from shardtune.options.migrating.advice import Advice, Given, automatic, unsupported, write


class Row(NamedTuple):
    ours: str  # the options that it leads to
    trl: Mapping[str, Any] = {}
    axolotl: Mapping[str, Any] = {}
    factory: Mapping[str, Any] = {}


def _switch(**settings: Any) -> dict[str, Advice]:
    return {"true": Advice(settings), "false": Advice()}


def _recipe(title: str) -> dict[str, Advice]:
    return {"false": Advice(), "0": Advice(), "*": unsupported(f"docs/recipes.md has the edit, under {title}")}


_NOTHING = Advice()
_OTHER_JOB = Advice(verdict="not supported", remark="Without it, this would be another kind of training")
_PACKING = {"false": _NOTHING, "*": automatic("A step counts rows here, not packs: see global_batch_size")}
_TEMPLATE = automatic("The tokenizer's template is used; for another, or if it has none, see sample_format")
_LORA = {"lora_init": "standard", "lora_dropout": "0"}
_NEAREST_8BIT = write("That is the nearest", optim="adamw_8bit")
_OPTIM = {
    "adamw_torch": write(optim="adamw"), "adamw_torch_fused": write(optim="adamw"),
    "adamw_bnb_8bit": write(optim="adamw_8bit"), "paged_adamw_32bit": write("It is not paged", optim="adamw"),
    "adamw_torch_8bit": _NEAREST_8BIT, "adamw_torch_4bit": _NEAREST_8BIT, "paged_adamw_8bit": _NEAREST_8BIT,
}  # fmt: skip
_DPO = Advice(defaults={"loss_type": "dpo"})  # another option may name a kind of it
_LOSSES = {name: write(loss_type=name) for name in ("dpo", "sigmoid", "ipo", "simpo", "orpo", "kto")}

COUNTERPARTS = [
    Row("model_name_or_path", {}, {"base_model": "model_name_or_path"}),
    Row("revision", {"model_revision": "revision"}, {"revision_of_model": "revision"}),
    Row("config_overrides",
        {"router_aux_loss_coef": lambda value, _: write(config_overrides={"router_aux_loss_coef": float(value)})},
        {"model_config overrides_of_model_config": "config_overrides"}),
    Row("train_dataset dataset_weights",
        {"dataset_name": advice.translate_dataset_name, "datasets": advice.translate_datasets("train_dataset"),
         "dataset_config dataset_train_split": advice.translate_dataset_part},
        {"pretraining_dataset": advice.translate_datasets("train_dataset")},
        {"dataset": advice.translate_registered("train_dataset")}),
    Row("eval_dataset eval_fraction",
        {"dataset_test_split": advice.translate_dataset_part, "test_split_size": advice.translate_held_out},
        {"test_datasets": advice.translate_datasets("eval_dataset"), "val_set_size": advice.translate_held_out},
        {"val_size": advice.translate_held_out}),
    Row("columns", {"dataset_text_field": {"text": _NOTHING, "*": lambda value, _: write(columns={"text": value})}}),
    Row("streaming", {"dataset_streaming": "streaming"}),
    Row("num_proc", {"dataset_num_proc": "num_proc"}, {"dataset_processes": "num_proc"},
        {"preprocessing_num_workers": "num_proc"}),
    Row("sample_format tokenizer_path",
        {"chat_template_path": advice.translate_template_path},
        {"chat_template": {"chatml": write(sample_format="chatml"), "tokenizer_default": _NOTHING, "*": _TEMPLATE},
         "chat_template_jinja": lambda value, _: write(sample_format=value) if "{" not in value
         else unsupported("Save the template as a file, and name that as sample_format"),
         "tokenizer_config": "tokenizer_path"},
        {"template": {"chatml": write(sample_format="chatml"), "*": _TEMPLATE}}),
    Row("template_kwargs", {}, {"chat_template_kwargs": "template_kwargs"},
        {"enable_thinking": lambda value, _: write(template_kwargs={"enable_thinking": TRUTH[value.lower()]})}),
    Row("eos_token added_tokens", {},
        {"special_tokens": advice.translate_special_tokens, "tokens": advice.translate_tokens},
        {"add_tokens add_special_tokens": "added_tokens"}),
    Row("no_mask last_turn_only",
        {"completion_only_loss": {"true": _NOTHING, "false": write(no_mask="true")},
         "assistant_only_loss": {"true": _NOTHING,
                                 "false": write("TRL would still mask a prompt column", no_mask="true")}},
        {"train_on_inputs": _switch(no_mask="true")},
        {"train_on_prompt": _switch(no_mask="true"), "mask_history": _switch(last_turn_only="true")}),
    Row("max_length overlong",
        {"max_seq_length": "max_length"},
        {"sequence_len": lambda value, _: Advice({"max_length": value}, defaults={"overlong": "drop"}),
         "excess_length_strategy": "overlong"},
        {"cutoff_len": "max_length"}),
    Row("per_device_train_batch_size per_device_eval_batch_size global_batch_size", {},
        {"micro_batch_size": lambda value, _: Advice({"per_device_train_batch_size": value},
                                                     defaults={"gradient_accumulation_steps": "1"}),
         "eval_batch_size": "per_device_eval_batch_size",
         "batch_size": lambda value, _: write("Multiply it by the number of GPUs", global_batch_size=value)}),
    Row("num_train_epochs", {}, {"num_epochs": "num_train_epochs"}),
    Row("lr_scheduler_type lr_scheduler_kwargs", {},
        {"lr_scheduler": advice.translate_schedule,
         "cosine_min_lr_ratio": lambda value, given: write(lr_scheduler_kwargs={"min_lr_rate": float(value)})
         if given.get("lr_scheduler") == "cosine" else _NOTHING}),
    Row("optim", {}, {"optimizer": _OPTIM | {"*": "optim"}}, {"use_muon": _switch(optim="muon")}),
    Row("lora load_in_4bit",
        {"use_peft": advice.translate_use_peft},
        {"adapter": {"lora": Advice({"lora": "true"}, defaults=_LORA),
                     "qlora": Advice({"lora": "true", "load_in_4bit": "true"}, defaults=_LORA), "*": _OTHER_JOB}},
        {"finetuning_type": {"lora": advice.translate_factory_lora, "full": _NOTHING, "*": _OTHER_JOB,
                             "freeze": unsupported("Name the layers that train as unfrozen_parameters")},
         "quantization_bit": {"4": write(load_in_4bit="true")}}),
    Row("lora_r lora_target_modules", {"target_modules": "lora_target_modules"},
        {"lora_target_linear": {"true": advice.translate_all_linear, "false": _NOTHING}},
        {"lora_rank": "lora_r", "lora_target": {"all": _NOTHING, "*": "lora_target_modules"}}),
    Row("lora_init init_adapter", {},
        {"peft_init_lora_weights": {"true": write(lora_init="standard"), "*": "lora_init"},
         "lora_model_dir": "init_adapter"},
        {"pissa_init": _switch(lora_init="pissa"), "adapter_name_or_path": "init_adapter"}),
    Row("use_rslora use_dora lora_modules_to_save", {"modules_to_save": "lora_modules_to_save"},
        {"peft_use_rslora": "use_rslora", "peft_use_dora": "use_dora"}, {"additional_target": "lora_modules_to_save"}),
    Row("lora_tokens", {}, {"peft_trainable_token_indices": unsupported("Name the tokens themselves as lora_tokens")}),
    Row("quantize_experts", {}, {"quantize_moe_experts": "quantize_experts"}),
    Row("dtype", {"bf16": advice.translate_bf16, "torch_dtype": {"auto": _NOTHING, "*": advice.translate_dtype}},
        {"bfloat16": _switch(dtype="bf16"), "float16": _switch(dtype="fp16"), "float32": _switch(dtype="fp32")},
        {"pure_bf16": {"true": write("Trained weights stay in fp32", dtype="bf16"), "false": _NOTHING}}),
    Row("attn_impl", {"attn_implementation": {
        **dict.fromkeys(("flash_attention_2", "flex_attention", "sdpa", "eager"), "attn_impl"), "*": automatic()}}),
    Row("activation_checkpointing",
        {"gradient_checkpointing": {"true": write(activation_checkpointing="on"),
                                    "false": write(activation_checkpointing="off"),
                                    "*": write("Nothing is offloaded", activation_checkpointing="on")}},
        {}, {"disable_gradient_checkpointing": _switch(activation_checkpointing="off")}),
    Row("liger compile", {"use_liger_kernel": {"true": write(liger="on"), "false": write(liger="off")},
                          "torch_compile": {"auto": _NOTHING, "*": "compile"}}),
    Row("cpu_offload cp_size", {"fsdp_config": advice.translate_fsdp},
        {"context_parallel_size sequence_parallel_degree": "cp_size"}),
    Row("eval_strategy save_strategy", {"evaluation_strategy": "eval_strategy"},
        {"evals_per_epoch": advice.translate_evals,
         "saves_per_epoch": {"1": write(save_strategy="epoch"), "0": _NOTHING,
                             "*": write("For more checkpoints, give save_steps instead", save_strategy="epoch")}}),
    Row("keep_best best_metric early_stopping_patience",
        {"load_best_model_at_end": "keep_best",
         "metric_for_best_model": {"loss": _NOTHING, "eval_loss": _NOTHING,
                                   "*": lambda value, _: write("Use its name in metrics.jsonl", best_metric=value)}},
        {}, {"early_stopping_steps": "early_stopping_patience"}),
    Row("resume deterministic", {"resume_from_checkpoint": "resume", "full_determinism": "deterministic"},
        {"auto_resume_from_checkpoints": _switch(resume="true")}),
    Row("report_to run_name", {},
        {"use_tensorboard": _switch(report_to="tensorboard"), "use_mlflow": _switch(report_to="mlflow"),
         "use_wandb": {"true": _NOTHING, "false": Advice(defaults={"report_to": "none"})},
         "wandb_name mlflow_run_name": "run_name"}),
    Row("eval_generations", {}, {"num_generation_samples": "eval_generations"}),
    Row("loss_type",
        {"loss_type": {**_LOSSES, "nll": _NOTHING, "chunked_nll": _NOTHING, "dft": _recipe("DFT"), "*": _OTHER_JOB}},
        {"rl": {**_LOSSES, "dpo": _DPO, "*": _OTHER_JOB}, "dpo_loss_type": _LOSSES},
        {"stage": {"sft": _NOTHING, "pt": _NOTHING, "dpo": _DPO, "kto": _LOSSES["kto"], "*": _OTHER_JOB},
         "pref_loss": _LOSSES}),
    Row("beta label_smoothing sft_weight length_normalize", {"cpo_alpha rpo_alpha": "sft_weight"},
        {"rl_beta dpo_beta orpo_alpha": "beta", "dpo_label_smoothing": "label_smoothing",
         "dpo_norm_loss": _switch(length_normalize="true")},
        {"pref_beta": "beta", "pref_ftx": "sft_weight"}),
    Row("desirable_weight undesirable_weight ref_model_name_or_path", {},
        {"kto_desirable_weight": "desirable_weight", "kto_undesirable_weight": "undesirable_weight"},
        {"kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight",
         "ref_model": "ref_model_name_or_path",
         "ref_model_adapters": unsupported("Give the adapter's folder as ref_model_name_or_path: it names its base")}),
    Row("teacher_model_name_or_path teacher_revision kl_weight kl_direction temperature",
        {"teacher_model_revision": "teacher_revision", "beta": advice.translate_beta,
         "temperature": lambda value, given: write(temperature=value) if "teacher_model_name_or_path" in given
         else unsupported()},
        {"kd_trainer": {"true": write("Name it: it runs beside the student", teacher_model_name_or_path="TEACHER"),
                        "false": _NOTHING},
         "kd_alpha kd_ce_alpha": advice.translate_kd_weights, "kd_temperature": "temperature"}),
]  # fmt: skip

AUTOMATIC = Row(
    "",
    {
        "packing padding_free": _PACKING,
        "do_train": {"true": _NOTHING, "*": automatic()},
        "logging_strategy": {"steps": _NOTHING, "*": automatic()},
        "deepspeed fsdp fsdp_*": automatic("Every run uses FSDP2; see cpu_offload and shard_size"),
        "*_full_eval bnb_4bit_compute_dtype": automatic("dtype decides it"),
        "logging_dir": automatic("Logs go into output_dir"),
        "do_eval greater_is_better *_checkpointing_kwargs packing_strategy eval_packing pad_token "
        "pad_to_multiple_of shuffle_dataset group_by_length remove_unused_columns average_tokens_across_devices "
        "auto_find_batch_size liger_* dataloader_* ddp* local_rank tf32 use_cache bnb_4bit_quant_storage "
        "precompute_ref_* logging_first_step save_safetensors eval_accumulation_steps": automatic(),
    },
    {
        "sample_packing": _PACKING,
        "plugins": automatic("Fused kernels are built in; any other plugin has no counterpart"),
        "*sample_packing* batch_flattening pad_to_sequence_len *_attention flash_attn* *_kernel *cross_entropy "
        "use_*kernels use_*moe experts_implementation device_map low_cpu_mem_usage "
        "model_type tokenizer_type eot_tokens dataset_prepared_path shuffle_merged_datasets lora_fan_in_fan_out "
        "dp_shard_size strict": automatic(),
    },
    {
        "neat_packing": _PACKING,
        "dataset_dir overwrite_cache tokenized_path plot_loss compute_accuracy resize_vocab freeze_vision_tower "
        "freeze_multi_modal_projector pissa_convert use_unsloth*": automatic(),
    },
)
# Any name that is nowhere else is not supported either. These have a harmless value, advice, or a like name here.
UNSUPPORTED = Row(
    "",
    {
        "adam_epsilon": lambda value, _: _NOTHING if float(value) == 1e-8 else unsupported("It is 1e-8"),
        "label_smoothing_factor": _recipe("Label smoothing"),
        "load_in_8bit": {"false": _NOTHING, "*": unsupported("load_in_4bit takes less memory")},
        "bnb_4bit_quant_type": {"nf4": _NOTHING},
        "lora_task_type": {"causal_lm": _NOTHING, "*": _OTHER_JOB},
        "truncation_mode": {"keep_start": _NOTHING},
        "disable_dropout": {"true": _NOTHING},
        "hub_token": unsupported("Set the variable HF_TOKEN"),
        "hub_strategy": {"end": _NOTHING, "*": unsupported("push_to_hub uploads the result, at the end")},
        "data_seed": unsupported("seed decides the order of the rows too"),
        "parallelism_config": unsupported("See cp_size and shard_size"),
        "lmbda seq_kd": {"0.0": _NOTHING, "false": _NOTHING, "*": unsupported("The student learns on the data's text")},
        "use_cpu": {"false": _NOTHING, "*": unsupported("Set the variable CUDA_VISIBLE_DEVICES to nothing")},
        "save_only_model use_bnb_nested_quant activation_offloading neftune_noise_alpha": {"false": _NOTHING},
    },
    {
        "loraplus_lr_ratio": _recipe("LoRA+"),
        "use_dft": _recipe("DFT"),
        "wandb_entity wandb_mode": unsupported("Set the variable of that name, in capitals"),
        "reward_model process_reward_model diffusion*": {"false": _NOTHING, "*": _OTHER_JOB},
        "processor_type": unsupported("Only text is trained"),
        "dp_replicate_size": {"1": _NOTHING, "*": unsupported("shard_size says over how many ranks to shard")},
        "profiler_steps": unsupported("profile_step names one step"),
        "bos_token use_mora": unsupported(),
        "tensor_parallel_size expert_parallel_size": {"1": _NOTHING},
    },
    {
        "use_dft_loss": _recipe("DFT"),
        "max_samples": unsupported("dataset_weights takes a share of the rows"),
        "do_predict": {"false": _NOTHING, "*": _OTHER_JOB},
    },
)

# Names that we have too. These translate a value that ours refuses.
OTHER_VALUES = {
    "optim": _OPTIM,
    "loss_type": {"sigmoid_norm": write(loss_type="dpo", length_normalize="true")},
    "dtype": advice.translate_dtype,
    "warmup_steps": advice.translate_warmup,
    **dict.fromkeys(("eval_steps", "save_steps", "logging_steps"), advice.translate_fraction),
    "max_length": {"none": write("It fits the data, within the model's positions and the memory", max_length="auto")},
    "save_strategy": {"best": write(keep_best="true")},
}
# These take the same values, and mean something else. They speak only where another trainer's config is refused.
OTHER_MEANINGS: dict[str, Any] = {
    "max_steps": "only shortens the run: to train past an epoch, raise num_train_epochs too",
    "overwrite_output_dir": "removes the earlier run's checkpoints and results",
    "cache_dir": "holds tokenised data; the variable HF_HOME says where models go",
    "unfrozen_parameters": "takes plain regular expressions: a dot is any character, and [:N] names no rows",
    "hub_model_id": "uploads nothing without push_to_hub",
    "lora_target_modules": advice.translate_pattern,
    "eval_dataset": advice.translate_registered("eval_dataset"),
}
SCRIPT_OPTIONS = {  # those that sft.py lacks
    "dpo": "loss_type beta simpo_gamma label_smoothing sft_weight desirable_weight undesirable_weight "
    "length_normalize ref_model_name_or_path ref_revision",
    "distill": "teacher_model_name_or_path teacher_revision kl_weight kl_direction temperature",
}


def list_names() -> Iterator[tuple[str, Any, bool]]:
    """Yield each name or pattern, how it translates, and whether it is TRL's."""
    for row in (*COUNTERPARTS, UNSUPPORTED, AUTOMATIC):
        for column in (row.trl, row.axolotl, row.factory):
            yield from ((name, how, column is row.trl) for names, how in column.items() for name in names.split())


def look_up(name: str) -> tuple[Any, bool] | None:
    """Return how a name translates, and whether it is TRL's."""
    return next(((how, is_trl) for pattern, how, is_trl in list_names() if fnmatch.fnmatchcase(name, pattern)), None)


def translate(how: Any, value: Any, given: Given) -> Advice | None:
    """Return None for a value that `how` does not know."""
    if isinstance(how, dict):
        text = str(value).lower()
        key = next((key for key in (text, str(TRUTH.get(text, "*")).lower(), "*") if key in how), None)
        return translate(how[key], value, given) if key else None
    if isinstance(how, str):
        return Advice({how: value})
    try:
        return how if isinstance(how, Advice) else how(value, given)
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError):  # the other trainer refuses it too
        return None
