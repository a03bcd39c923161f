"""Load what a serve command names with SGLang's model runner, on the CPU, and report what it loads and decodes.

Its kernels are published only for GPUs. Plain models run without them, by SGLang's own PyTorch code, but drafts do not.
"""
# ruff: noqa: E402

import contextlib
import shlex
import sys
import types

from engine_jobs import answer_jobs, audit, forgo_pinning


class NoKernels(types.ModuleType):
    """Lets SGLang import its kernels, and fails if it calls one."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: sys.exit(f"SGLang called the kernel {name}.")


sys.modules["sgl_kernel"] = NoKernels("sgl_kernel")

import sglang.srt.models.registry  # noqa: F401  (every model class, once for all jobs)
from sglang.benchmark import model_batch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state
from sglang.srt.model_loader import get_model
from sglang.srt.server_args import PortArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def score(requests, runner):
    """SGLang's benchmark samples from what its model returns, which for a scorer is no logits."""
    outputs = []
    runner.sample = lambda output, _: outputs.append(output)
    with contextlib.suppress(AttributeError):
        model_batch.extend(requests, runner)
    return outputs[0].embeddings.item()


def load_draft(options, algorithm, runner):
    """Return the draft with what it borrows from the target, and the target's layers whose inputs it would be given."""
    config = ModelConfig.from_server_args(options, options.speculative_draft_model_path, is_draft_model=True)
    draft = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    target, (embedding, head) = runner.model, runner.model.get_embed_and_head()
    taps = spec_aux_hidden_state.resolve_spec_aux_hidden_state_config(
        server_args=options,
        model_config=runner.model_config,
        spec_algorithm=SpeculativeAlgorithm.from_string(algorithm),
        is_draft_worker=False,
    )
    if algorithm == "EAGLE":
        draft.set_embed_and_head(embedding, head)
    elif algorithm == "EAGLE3":
        draft.set_embed(embedding)
        target.set_eagle3_layers_to_capture(taps.eagle_aux_hidden_state_layer_ids)
    elif algorithm == "DFLASH":
        target.set_dflash_layers_to_capture(taps.dflash_target_layer_ids)
    return draft, target.model.layers_to_capture


def run(command, folders, prompts, count):
    forgo_pinning()
    words = shlex.split(command)
    assert words[:3] == ["python", "-m", "sglang.launch_server"]
    algorithm = prepare_server_args(words[3:]).speculative_algorithm  # which needs kernels, so it is then left out
    options = prepare_server_args([word for word in words[3:] if word not in ("--speculative-algorithm", algorithm)])
    options.resolve_once()
    options.check_server_args()
    bench, _, _ = model_batch._load_rank_model(options, PortArgs.init_new(options), 0, 0, False)
    runner, answers = bench.torch_runner, []
    if algorithm:
        draft, taps = load_draft(options, algorithm, runner)
        return audit([runner.model, draft], folders) | {"taps": taps}
    for prompt in prompts:
        requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, len(prompt), [prompt], count)
        if options.is_embedding:
            answers.append({"score": score(requests, runner)})
            continue
        if options.lora_paths:
            for adapter in runner.lora_manager.lora_refs:
                requests[0].lora_id = adapter
                runner.lora_manager.fetch_new_loras({adapter})
        token, logits, batch = bench.extend(requests)
        steps = [(token.item(), logits.log_softmax(-1).max().item())]
        while len(steps) < count:
            token, logits = bench.decode(token, batch)
            steps.append((token.item(), logits.log_softmax(-1).max().item()))
        answers.append(dict(zip(("tokens", "logprobs"), zip(*steps, strict=True), strict=True)))
    return audit([runner.model], folders) | {"answers": answers}


if __name__ == "__main__":
    answer_jobs(run)
