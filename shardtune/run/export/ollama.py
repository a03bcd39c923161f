"""A whole export's Modelfile, with which Ollama prompts, stops and samples as the export's own files say.

Without one, Ollama guesses a template, penalises repeats, and may cut a chat at 4,096 tokens.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from shardtune.data.template import Template
from shardtune.run.export.go_template import Joints, follow_reasoning, learn_joints, spell_refusal, spell_template

MODELFILE = "Modelfile"
NO_CHAT = "Ollama cannot chat with this model"
_CONTEXT_TOKENS = 16_384  # Ollama takes the memory for all of them at once
_OWN_RENDERERS = ("gemma4", "laguna", "nemotron_h")  # the model types for which Ollama ignores TEMPLATE


class _Inexact(Exception):
    """Why Ollama's prompts would not be those of training."""


def write_modelfile(
    folder: Path,
    tokenizer: Any,
    template_kwargs: dict[str, Any],
    system_prompt: str | None,
    is_protected: bool,
    max_length: int = 0,
) -> None:
    """Add it to an export's other files. Its context is the model's, up to 16,384 tokens or a longer `max_length`."""
    config, generation, settings = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "generation_config", "tokenizer_config")
    )
    end_ids = [token_id for token_id in generation.get("eos_token_id", []) if 0 <= token_id < len(tokenizer)]
    stops = tokenizer.convert_ids_to_tokens(end_ids)
    try:
        if config["model_type"].startswith(_OWN_RENDERERS):
            raise _Inexact("it gives this family a template of its own")
        if is_protected and not all(isinstance(value, int | float) for value in template_kwargs.values()):
            raise _Inexact("--template_kwargs may quote the protected data, so it is not written here")
        template = _open_template(tokenizer, template_kwargs)
        stops += template.stops
        joints = _fit_to_tokenizer(learn_joints(template), tokenizer.bos_token, settings)
        limits = []
        if system_prompt and is_protected:
            limits.append(
                "Ollama must be sent the --system_prompt: it may quote the protected data, so it is not here."
            )
        elif system_prompt:
            joints = _open_with(system_prompt, joints)
        drops_reasoning, is_exact = follow_reasoning(template)
        text = spell_template(joints, drops_reasoning)
        if ("start", "system") not in joints:
            limits.append("Ollama refuses a system turn: the chat template has no fixed place for one.")
        if not is_exact:
            limits.append("Ollama cannot lay out an earlier reply's <think> block as the chat template does.")
        if "strftime_now" in template.source:
            limits.append("Ollama keeps the day of this export wherever the chat template writes today's date.")
    except _Inexact as reason:
        limits = [f'{NO_CHAT}: {reason}. It answers only prompts that you render, and send with "raw": true.']
        text = spell_refusal("this Modelfile takes only raw prompts")

    context = max(_CONTEXT_TOKENS, max_length)
    context = min(context, (config.get("text_config") or config).get("max_position_embeddings") or context)
    parameters = [*_choose_sampling(generation).items(), ("num_ctx", context)]
    parameters += [("stop", f'"""{stop}"""') for stop in dict.fromkeys(stops) if stop and stop.isprintable()]
    lines = [*(f"# {limit}" for limit in limits), "FROM .", f'TEMPLATE """{text}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters]
    (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_limits(folder: Path) -> list[str]:
    """Return what an export's Modelfile says that Ollama cannot do."""
    file = folder / MODELFILE
    lines = file.read_text("utf-8", "replace").splitlines() if file.exists() else []
    return [line.removeprefix("# ") for line in lines if line.startswith("# Ollama ")]


def _open_template(tokenizer: Any, template_kwargs: dict[str, Any]) -> Template:
    try:
        return Template(tokenizer, tokenizer.get_added_vocab(), template_kwargs)
    except Exception:  # a template is a program, and no export is lost for its sake
        raise _Inexact("it has no chat template that renders a plain chat") from None


def _fit_to_tokenizer(joints: Joints, bos: str | None, settings: dict[str, Any]) -> Joints:
    """Ollama puts BOS and EOS around each prompt if tokenizer_config.json says so, whatever the prompt holds."""
    if not joints:
        raise _Inexact("its chat template does more to a chat than put fixed text between the turns")
    if settings.get("add_eos_token"):
        raise _Inexact("it would end each prompt with EOS, since tokenizer_config.json has add_eos_token")
    if not (bos and settings.get("add_bos_token")):
        return joints
    starts = {pair: joint for pair, joint in joints.items() if pair[0] == "start"}
    if not all(joint.before.startswith(bos) for joint in starts.values()):
        raise _Inexact("it would begin each prompt with BOS, by add_bos_token, and the chat template does not")
    return joints | {
        pair: dataclasses.replace(joint, before=joint.before.removeprefix(bos)) for pair, joint in starts.items()
    }


def _open_with(system_prompt: str, joints: Joints) -> Joints:
    """Give a system prompt to each chat that has none. A Modelfile's own SYSTEM cannot hold every text."""
    if not (first := joints.get(("start", "system"))):
        raise _Inexact("its chat template has no fixed place for the --system_prompt")
    opening = first.before + (system_prompt.strip() if first.trims else system_prompt)
    opened = {pair: joint for pair, joint in joints.items() if pair != ("start", "assistant")}
    for (last, role), joint in joints.items():
        if last == "system":
            opened["start", role] = dataclasses.replace(joint, before=opening + joint.before)
    return opened


def _choose_sampling(generation: dict[str, Any]) -> dict[str, float]:
    """Ollama counts repeats in another way than transformers, and `infer.py` penalises none."""
    values: dict[str, float] = {"temperature": 0}
    if generation.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers'
        values = {name: generation.get(name, default) for name, default in defaults.items()}
    return values | {"repeat_penalty": 1}
