"""What `model(batch)` offers to an edited script: the base, the hidden states, and calls that disturb nothing."""

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from support import calls, plain, tiny

from shardtune.data.batching.packing import pack
from shardtune.data.sample import Sample
from shardtune.errors import UserError
from shardtune.model.objective import FastPath
from shardtune.model.token_losses import TokenLosses
from shardtune.world import World

ROWS, TOKENIZER = tiny.make_rows(10), tiny.make_tokenizer()
ONE_STEP = {"global_batch_size": 10, "max_steps": 1, "save_steps": 0, "record_gradients": True}


def save_adapter(base, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, task_type="CAUSAL_LM", **{"target_modules": ["q_proj", "up_proj"]} | settings)
    model = peft.get_peft_model(plain.load(base), config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def compute_gradients(model, compute_losses):
    """`compute_losses(ids)` gives a value for each token but the last."""
    parts = []
    for ids, labels in (map(torch.tensor, plain.encode(TOKENIZER, row)) for row in ROWS):
        parts.append(compute_losses(ids)[labels[1:] != -100])
    torch.cat(parts).mean().backward()
    named = ((name.removeprefix("base_model.model."), weight.grad) for name, weight in model.named_parameters())
    return {name: gradient for name, gradient in named if gradient is not None}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"lora_init": "olora", "reshard": "on", "activation_checkpointing": "on", "lora_tokens": "a"}),
        ("llama_tied", {"lora_init": "pissa", "reshard": "off", "lora_modules_to_save": "embed_tokens,lm_head,norm"}),
        ("moe", {"lora_init": "standard", "reshard": "on", "load_in_4bit": True}),
        ("qwen2", {"use_dora": True, "reshard": "off", "load_in_4bit": True, "lora_modules_to_save": "down_proj"}),
        ("llama", {"init_adapter": ["q_proj", "embed_tokens", "lm_head"]}),
    ],
)
def test_as_base_is_the_base_and_draws_nothing(train, models, tmp_path, family, settings):
    if settings.get("load_in_4bit") and settings["reshard"] == "on" and torch.__version__ < "2.12":
        settings = settings | {"reshard": "off"}  # which a 4-bit base needs there
    base, settings = models(family), dict(settings)
    faults = [(calls.watch_base, base, "load_in_4bit" in settings)]
    if "init_adapter" in settings:
        settings["init_adapter"] = save_adapter(base, tmp_path, target_modules=settings["init_adapter"])
    settings |= {"lora_dropout": 0.2, "learning_rate": 0.05, "global_batch_size": 3, "max_steps": 2, "save_steps": 0}
    notes = train(2, model_name_or_path=base, lora=True, faults=faults, **settings).notes
    found, expected, trained = (torch.cat(notes[name]) for name in ("found", "expected", "trained"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not found.requires_grad and not notes["draws"] and (trained - expected).abs().max() > 0.1


def test_a_compiled_layer_follows_the_switch():
    base, model = (tiny.build_model("llama", num_hidden_layers=1) for _ in range(2))
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    objective, mlp = TokenLosses(model, None, torch.float32, World()).eval(), model.model.layers[0].mlp
    objective.take_path(FastPath(fused_linears=True))
    mlp.forward = torch.compile(mlp.forward, backend="eager")
    batch = pack([Sample(np.arange(9, dtype=np.int32), np.arange(9) > 0)], "padded")
    with torch.no_grad():
        adapted = objective(batch)
        with objective.as_base():
            torch.testing.assert_close(objective(batch), calls.compute_losses(base, batch))
        assert torch.equal(objective(batch), adapted) and not torch.allclose(adapted, calls.compute_losses(base, batch))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "Full fine-tuning .* Add --lora"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora' rewrites the base"),
        ({"init_lora_weights": "pissa_niter_2"}, "rewrites the base"),
        ({"bias": "all"}, "trains biases of the base"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "changes the base's layers"),
        ({}, "model.norm.weight of the base trains"),
    ],
)
def test_a_base_that_has_changed_is_refused(settings, cause):
    model = tiny.build_model("qwen2")
    if settings is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **settings)).get_base_model()
    model.model.norm.requires_grad_(True)
    with pytest.raises(UserError, match=cause), TokenLosses(model, None, torch.float32, World()).as_base():
        pass


@pytest.mark.parametrize(
    ("family", "reshard", "config"),
    [("gemma2", "on", {}), ("head_bias", "off", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]})],
)
def test_a_kl_to_the_bases_logits_has_pefts_gradients(train, models, tmp_path, family, reshard, config):
    adapter = save_adapter(models(family), tmp_path, **config)
    model, base = plain.load(adapter, trainable=True), plain.load(models(family)).requires_grad_(False)
    expected = compute_gradients(
        model, lambda ids: calls.add_kl(model(ids[None]).logits[0, :-1], ids[1:], base(ids[None]).logits[0, :-1])
    )
    settings = {"model_name_or_path": models(family), "lora": True, "init_adapter": adapter, "reshard": reshard}
    run = train(2, faults=[(calls.penalise_kl,)], micro_batch_tokens=200, **settings, **ONE_STEP)
    assert run.path["batching"] == "tree"
    plain.assert_close(run.gradients[0], expected)


@pytest.mark.parametrize(("reshard", "weight"), [("on", 0.0), ("off", 1.0)])
def test_a_head_on_the_hidden_states_has_plain_gradients(train, models, reshard, weight):
    model = plain.load(models())
    model.my_head = calls.make_head()

    def compute_losses(ids):
        output = model(ids[None], output_hidden_states=True)
        own = model.my_head(output.hidden_states[-1][0, :-1]).square().mean(1)
        return own + F.cross_entropy(output.logits[0, :-1], ids[1:], reduction="none") if weight else own

    faults = [(calls.train_head, True, True, weight)]
    run = train(2, faults=faults, reshard=reshard, micro_batch_tokens=200, **ONE_STEP)
    assert run.path["batching"] == "tree"
    plain.assert_close(run.gradients[0], compute_gradients(model, compute_losses))


@pytest.mark.parametrize(
    ("has_dropout", "settings"),
    [
        (True, {"lora": True, "lora_dropout": 0.2, "reshard": "on", "activation_checkpointing": "on"}),
        (False, {"lora": True, "lora_dropout": 0.2, "reshard": "off", "activation_checkpointing": "on"}),
        (False, {"reshard": "off", "freeze_parameters": "norm", "save_dtype": "bf16"}),
    ],
)
def test_calls_without_gradients_disturb_nothing(train, models, has_dropout, settings):
    settings = settings | ONE_STEP | {"max_steps": 2, "global_batch_size": 5, "micro_batch_tokens": 100}
    base = models("moe", router_aux_loss_coef=0.5)
    quiet, interrupted = (
        train(2, model_name_or_path=base, faults=[(calls.train_head, interrupts, has_dropout)], **settings)
        for interrupts in (False, True)
    )
    for name in ("loss", "balancing_loss", "token_accuracy", "total_grad_norm"):
        assert interrupted.column(name) == quiet.column(name) != []
    for found, expected in zip(interrupted.gradients, quiet.gradients, strict=True):
        plain.assert_close(found, expected, 0)
