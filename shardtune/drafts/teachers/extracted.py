"""Get the target model's hidden states from a vLLM server, by its `extract_hidden_states` feature.

A rank sends each sample as a prompt, a step before it needs it. The server writes the states to a folder that both see,
and the rank reads and removes the file. The file does not say which layers it holds, so the served model's name does.
"""

import copy
import dataclasses
import fcntl
import json
import os
import re
import shlex
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from shardtune.data.sample import Sample
from shardtune.drafts.target import States, Target
from shardtune.drafts.teachers.provider import StateProvider, hash_target, require_same_target
from shardtune.errors import BAD_JSON, UserError, explain_errors
from shardtune.model.parts import find_text_model
from shardtune.world import World, announce

_NUM_REQUESTS = 16  # that a rank has open at a time, for the server to batch
_RETRY_SECONDS = 0.25
_LOGPROB_TOLERANCE = 0.5  # bf16 rounds a logit of 40 by up to 0.125


def spell_extraction(target: str, revision: str | None, layers: Sequence[int]) -> str:
    """Return the command of a server that writes the inputs of `layers`, where the last is one past the end."""
    config = {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}}
    method = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": config}
    connector: dict[str, Any] = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": "/dev/shm/states"}
    words = [os.path.abspath(target)] if Path(target).is_dir() else [target, "--revision", revision or "main"]
    words += ["--served-model-name", _name_model(layers), "--speculative-config", json.dumps(method)]
    return shlex.join(["vllm", "serve", *words, "--kv-transfer-config", json.dumps(connector)])


def _name_model(layers: Sequence[int]) -> str:
    return "-".join(["states", *map(str, layers)])


class Extractor(StateProvider):
    def __init__(self, url: str, timeout_seconds: float, world: World) -> None:
        self.url, self.timeout_seconds, self.world = url.rstrip("/").removesuffix("/v1"), timeout_seconds, world
        self._pool, self._lock, self._is_closed = ThreadPoolExecutor(_NUM_REQUESTS), threading.Lock(), False
        self._asked: dict[int, tuple[Sequence[Sample], list[Future[States]]]] = {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # it shares a disk with us

    def __exit__(self, *_: Any) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)  # open requests end, and so remove their files

    @torch.no_grad()
    def connect(self, target: Target, taps: Sequence[int]) -> None:
        super().connect(target, taps)
        own_hash, self._layers = hash_target(target), [*taps, target.num_layers]
        command = spell_extraction(target.path or "", target.revision, self._layers)
        self._fix = f"Serve the target as below, with a shared_storage_path that every rank sees.\n{command}"
        announce(f"Taking the target's states from {self.url}, where this should run: {command}")
        with explain_errors(f"{self.url} does not answer as vLLM does", self._fix, BAD_JSON):
            roots = {model["id"]: model["root"] for model in self._call("models")["data"]}
        if (root := roots.get(name := _name_model(self._layers))) is None:
            raise UserError(f"{self.url} serves {', '.join(roots)}, and this draft reads {name}. {self._fix}")
        if root != target.path:
            served = dataclasses.replace(target, path=root, sources=(root,))
            require_same_target(hash_target(served) if Path(root).is_dir() else "", own_hash, f"vLLM's {root}")

        # vLLM's last state is not yet normed. The copy stays on the CPU, and out of FSDP's hands.
        modules = find_text_model(target.model).named_modules()
        norms = [module for name, module in modules if re.search(r"(norm|ln)(_f)?$", name)]
        self._norm = copy.deepcopy(norms[-1]).float() if norms else torch.nn.Identity()
        states, choice = self._extract(list(range(10, 18)), logprobs=20, return_tokens_as_token_ids=True)
        final = states["final"][None, -1:].to(target.head.dtype)
        with target.model.get_output_embeddings().register_forward_pre_hook(lambda *_: final):
            ours = target.model(input_ids=torch.ones(1, 1, dtype=torch.int64), use_cache=False).logits
        ours = ours.flatten().float().log_softmax(0)
        for token, logprob in choice["logprobs"]["top_logprobs"][0].items():
            if not abs(ours[int(token.removeprefix("token_id:"))] - logprob) < _LOGPROB_TOLERANCE:
                raise UserError(
                    f"The last states from {self.url} do not give its own predictions. If it was started as above, "
                    "this target ends in more than a norm: use --teacher_dir."
                )

    def announce(self, samples: Sequence[Sample]) -> None:
        with self._lock:
            if id(samples) not in self._asked and not self._is_closed:
                self._asked[id(samples)] = samples, [self._pool.submit(self._read, sample) for sample in samples]

    def fetch(self, samples: Sequence[Sample]) -> list[States]:
        self.announce(samples)
        return [future.result() for future in self._asked.pop(id(samples))[1]]

    def _read(self, sample: Sample) -> States:
        return self._extract(sample.input_ids.tolist())[0]

    @torch.no_grad()
    def _extract(self, token_ids: list[int], **settings: Any) -> tuple[States, Any]:
        """Return a sequence's states, and the server's choice of the token after it."""
        request = {"model": _name_model(self._layers), "prompt": token_ids, "max_tokens": 1, "temperature": 0}
        reply = self._call("completions", request | settings)
        if not (path := (reply.get("kv_transfer_params") or {}).get("hidden_states_path")):
            raise UserError(f"{self.url} writes no hidden states. {self._fix}")
        with explain_errors(f"Cannot take the states that vLLM wrote to {path}", self._fix):
            with open(f"{path}.lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)  # the server holds it until the file is whole
                tensors = load(Path(path).read_bytes())
            if tensors["token_ids"].tolist() != token_ids:
                raise UserError(f"{path} holds the states of other tokens. {self._fix}")
            os.remove(path)
            os.remove(lock.name)
        states = tensors["hidden_states"]  # [tokens, layers, width]
        if states.size(1) != len(self._layers):
            raise UserError(f"{self.url} writes {states.size(1)} layers, not {len(self._layers)}. {self._fix}")
        final = self._norm(states[:, -1].float()).to(states.dtype)
        return {"taps": states[:, :-1].flatten(1).clone(), "final": final}, reply["choices"][0]

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Try again while the server is starting or restarting."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(f"{self.url}/v1/{route}", json.dumps(body).encode() if body else None, headers)
        deadline = time.monotonic() + self.timeout_seconds
        while True:
            try:
                with self._opener.open(request, timeout=self.timeout_seconds) as response:
                    return json.load(response)
            except (OSError, HTTPException) as error:
                if isinstance(error, urllib.error.HTTPError) and error.code < 500:
                    reason = error.read(500).decode(errors="replace")
                    raise UserError(f"{self.url} refused a request: {reason} {self._fix}") from None
                if time.monotonic() > deadline or self._is_closed:
                    raise UserError(
                        f"{self.url} has not answered in {self.timeout_seconds:g} s ({error}). "
                        f"The run can --resume, and --teacher_timeout_seconds waits longer. {self._fix}"
                    ) from None
            time.sleep(_RETRY_SECONDS)
