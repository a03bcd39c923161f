"""What we print for an adapter's files. `make interop` gives such commands to the engines themselves."""

import itertools
import json
import shlex
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from shardtune.run.export.engines import say_how_to_serve, spell_serve_commands

EXPERTS = ("mlp.experts", "mlp.experts.base_layer")


def write_adapter(folder, layers=("q_proj", "v_proj"), others=(), **config):
    folder.mkdir(parents=True)
    names = [*(f"model.layers.0.{layer}.lora_{side}.weight" for layer in layers for side in "AB"), *others]
    save_file({f"base_model.model.{name}": torch.zeros(1) for name in names}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b", "r": 16} | config))
    return folder


@pytest.mark.parametrize(
    ("config", "rank"), [({}, None), ({"r": 17}, "32"), ({"r": 64}, "64"), ({"rank_pattern": {"q_proj": 300}}, "320")]
)
def test_vllm_gets_a_rank_that_it_accepts_and_that_holds_every_layer(tmp_path, config, rank):
    words = shlex.split(spell_serve_commands(write_adapter(tmp_path / "final", **config))["vLLM"])
    assert dict(itertools.pairwise(words)).get("--max-lora-rank") == rank


def test_any_path_stays_one_word(tmp_path):
    folder = write_adapter(tmp_path / "it's $(a), b", revision="abc")
    vllm, sglang = map(shlex.split, spell_serve_commands(folder).values())
    assert json.loads(vllm[-1]) == {"name": "tuned", "path": str(folder)} and sglang[-1] == f"tuned={folder}"
    assert vllm[2:7] == ["a/b", "--revision", "abc", "--tokenizer", str(folder)]
    assert str(tmp_path) not in str(spell_serve_commands(folder, shown_as="me/tuned"))


@pytest.mark.parametrize(("base", "published"), [("a/b", "a/b"), ("/home/me/b", "BASE")])
def test_only_a_command_for_this_machine_names_a_local_base(tmp_path, base, published):
    folder = write_adapter(tmp_path / "final", base_model_name_or_path=base)
    for shown_as, expected in ((None, base), (".", published)):
        vllm, sglang = map(shlex.split, spell_serve_commands(folder, shown_as).values())
        assert vllm[2] == sglang[4] == expected


@pytest.mark.parametrize(
    ("settings", "engines"),
    [
        ({"others": ["lm_head.token_adapter.trainable_tokens_delta"]}, []),
        ({"others": ["lm_head.lora_A.weight"]}, []),
        ({"layer_replication": [[0, 1], [0, 1]]}, []),
        ({"layers": EXPERTS[:1]}, []),
        ({"layers": EXPERTS}, ["vLLM"]),
        ({"layers": ["q_proj"]}, ["vLLM"]),
        ({"use_rslora": True}, ["vLLM"]),
        ({"r": 513}, ["SGLang"]),
    ],
)
def test_an_engine_that_cannot_load_it_gets_no_command_and_the_user_is_told_to_merge(
    tmp_path, capsys, settings, engines
):
    folder = write_adapter(tmp_path / "a/save_path", **settings)
    run = SimpleNamespace(path=tmp_path, final=folder)
    assert list(spell_serve_commands(folder)) == engines
    say_how_to_serve(run, False)
    assert f"merge --model_name_or_path {folder}" in capsys.readouterr().err
    say_how_to_serve(run, True)
    assert f"vllm serve {tmp_path}/merged\n" in capsys.readouterr().err
