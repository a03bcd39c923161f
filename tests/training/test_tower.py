"""Pictures on the prefix tree, against the processor and the model's own forward, one row at a time."""

import contextlib
import dataclasses
import functools
import threading
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from support import faults, plain, tiny
from support.pictures import needs_images
from support.runs import read_weights

import sft
from benchmarks import tiny_images
from benchmarks.families import differentiate
from benchmarks.tiny_images import ROWS
from shardtune.data.batching.dealing import Packing, assign
from shardtune.data.batching.packing import pack
from shardtune.data.pictures import Picture, make_picture
from shardtune.data.processor import Processor, require_replacements
from shardtune.data.sample import Sample
from shardtune.errors import UserError
from shardtune.model import rehearsal
from shardtune.model.features import FeatureCache
from shardtune.model.kernels import attention
from shardtune.model.kernels.masks import Reach, TreeAttention
from shardtune.model.tower import Tower
from shardtune.model.tower_cost import measure_tower
from shardtune.world import World

pytestmark = needs_images
FAMILIES = ["idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
TOWER = ("vision", "visual", "connector", "projector")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """case(family, first) is the options of a run on ROWS[first:], and the loss and gradients of its first step."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_images.save_pictures(folder)
        return folder, tiny_images.save_tiny(family, folder / "model")

    @functools.cache
    def make(family, first=0):
        (folder, processor), rows = save(family), ROWS[first:]
        tiny.write_rows(folder / f"{first}.jsonl", [tiny_images.write_row(*row) for row in rows])
        model = tiny_images.load_plainly(folder / "model")
        settings = {"model_name_or_path": folder / "model", "train_dataset": folder / f"{first}.jsonl"}
        settings |= {"global_batch_size": len(rows), "max_length": 512, "save_steps": 0}
        return settings, *differentiate(model, tiny_images.compute_losses(model, processor, rows))

    make.save = save
    return make


def lend_pixtral(world, run):
    return tiny_images.lend_pixtral()


@contextlib.contextmanager
def note_work(world, run):
    """Count the pictures that the steps encode, and note the threads that prepare their pixels."""
    run.notes |= {"threads": set(), "encoded": 0}
    finish, load, is_training = Tower._finish, Picture.load, []

    def count(tower, *arguments):
        before, features = tower.num_encoded, finish(tower, *arguments)
        run.notes["encoded"] += len(is_training) and tower.num_encoded - before
        return features

    def note_thread(picture):
        if picture.width in (128, 64):
            run.notes["threads"].add(threading.current_thread().name)
        return load(picture)

    counting, noting = mock.patch.object(Tower, "_finish", count), mock.patch.object(Picture, "load", note_thread)
    with counting, noting, faults.before_each_step(is_training.append):
        yield


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("num_ranks", "first", "trains"), [(1, 0, False), (2, 3, True)])
def test_each_family_is_exact(train, case, family, num_ranks, first, trains):
    """ROWS[3:] leaves one of two ranks without an image."""
    settings, loss, gradients = case(family, first)
    settings = settings | {"unfrozen_parameters": ".*" if trains else None}
    run = train(num_ranks, record_gradients=True, faults=[(lend_pixtral,)], **settings)
    assert run.path["batching"] == "tree" and "Turned off" not in run.output
    assert run.metrics[0]["loss"] == pytest.approx(loss, rel=1e-5)
    found = run.gradients[0]
    assert any(part in name for name in found for part in TOWER) == trains
    assert ("the tower and the projector are frozen" in run.output) != trains
    expected = {name: own for name, own in gradients.items() if trains or not any(part in name for part in TOWER)}
    assert not any(found[name].any() for name in found.keys() - expected.keys())  # as in LLaVA's last tower layer
    error = torch.cat([(found[name] - own).flatten() for name, own in expected.items()]).norm()
    assert error <= 1e-4 * torch.cat([own.flatten() for own in expected.values()]).norm()


def use_depth_as_position(world, run):
    return mock.patch.object(Tower, "find_positions", lambda _, batch: batch.position_ids)


def make_mask_causal(world, run):
    probe = attention._probe_mask
    return mock.patch.object(
        attention, "_probe_mask", lambda *given: dataclasses.replace(probe(*given), both_ways=False)
    )


@pytest.mark.parametrize(("family", "fault"), [("qwen3_vl", use_depth_as_position), ("gemma3", make_mask_causal)])
def test_the_self_check_catches_faults_that_only_images_show(train, case, family, fault):
    settings, loss, _ = case(family)
    run = train(faults=[(fault,)], **settings)
    assert "Turned off shared prefixes, blockwise attention: on images, losses off by" in run.output
    assert run.path["batching"] == "padded"
    assert run.metrics[0]["loss"] == pytest.approx(loss, rel=1e-5)


def test_frozen_features_serve_later_epochs_ranks_and_runs(train, case, tmp_path):
    settings = case("idefics3")[0] | {"global_batch_size": 2, "num_train_epochs": 2, "cache_dir": tmp_path}
    first = train(faults=[(note_work,)], **settings | {"save_steps": 2, "save_total_limit": 5})
    assert first.notes["encoded"] == 3
    assert first.notes["threads"] and "MainThread" not in first.notes["threads"]
    again = train(2, faults=[(note_work,)], resume_from_checkpoint=first.folder / "step_2", **settings)
    assert again.notes == {"encoded": 0, "threads": set()}
    assert again.column("loss")[-4:] == pytest.approx(first.column("loss")[2:], rel=1e-4)
    for path in (tmp_path / "features").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    rebuilt = train(faults=[(note_work,)], **settings)
    assert rebuilt.notes["encoded"] == 3 and rebuilt.column("loss") == first.column("loss")


def test_a_trained_tower_resumes_on_other_ranks(train, case):
    settings = case("llava")[0] | {"global_batch_size": 2, "unfrozen_parameters": r"multi_modal_projector,layers\.1\."}
    first = train(2, record_gradients=True, **settings | {"save_steps": 1, "save_total_limit": 5})
    parts = {name.split(".")[1] for name in first.gradients[0]}
    assert parts == {"multi_modal_projector", "language_model"}  # not the tower's layer 1
    again = train(1, resume_from_checkpoint=first.folder / "step_1", **settings)
    plain.assert_close(again.weights(), first.weights(), 1e-3)


@pytest.mark.parametrize(("family", "targets"), [("idefics3", "q_proj,connector,fc1"), ("qwen3_5", "up_proj,qkv")])
def test_lora_reaches_a_tower_only_by_a_name_of_its_own(train, case, family, targets):
    settings = case(family)[0] | {"lora": True, "lora_target_modules": targets, "max_length": None}
    run = train(2, num_train_epochs=2, save_dtype="fp32", eval_dataset=settings["train_dataset"], **settings)
    adapted = {name: weight for name, weight in read_weights(run.folder / "final").items() if "lora_B" in name}
    in_tower = {name.split(".")[-3] for name in adapted if any(part in name for part in TOWER)}
    assert in_tower == {"idefics3": {"proj", "fc1"}, "qwen3_5": {"qkv"}}[family]
    model = peft.PeftModel.from_pretrained(
        tiny_images.load_plainly(settings["model_name_or_path"]), run.folder / "final"
    )
    loss = torch.cat(tiny_images.compute_losses(model, case.save(family)[1])).mean().item()
    assert [value for name, value in run.metrics[-1].items() if name.endswith("_loss")] == [
        pytest.approx(loss, rel=1e-4)
    ]


def test_wildcards_around_a_name_of_the_text_model_leave_the_tower_frozen(train, case):
    run = train(unfrozen_parameters=r"layers\.1\..*,.*q_proj.*", **case("idefics3", 3)[0])
    assert "the tower and the projector are frozen" in run.output


def test_a_whole_projector_trains_beside_lora(train, case):
    settings = case("idefics3")[0] | {"lora": True, "lora_modules_to_save": "connector"}
    run = train(lora_target_modules="all-linear,vision_model", record_gradients=True, **settings)
    assert "parameters train in vision_model and connector" in run.output
    assert all(gradient.any() for name, gradient in run.gradients[0].items() if "connector" in name)
    assert any("connector" in name for name in run.weights())


def test_a_rounded_tower_leaves_the_cache_alone(train, case):
    settings = case("idefics3", 3)[0]
    run = train(save_dtype="bf16", eval_dataset=settings["train_dataset"], **settings)
    shipped = tiny_images.load_plainly(run.folder / "final").float()
    losses = tiny_images.compute_losses(shipped, case.save("idefics3")[1], ROWS[3:])
    assert run.metrics[-1]["eval_3_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-6)


def test_dpo_takes_each_pair_with_its_own_picture(train, case):
    folder, processor = case.save("qwen2_5_vl")
    pairs = [("Is it cold?", [0]), ("Is it cold?", [1]), ("Name a tree.", [])]
    rows = []
    for pair in pairs:
        chosen, rejected = (tiny_images.write_row(*pair, reply) for reply in ("Yes.", "Never."))
        rows.append({"chosen": chosen["messages"], "rejected": rejected["messages"], "images": chosen["images"]})
    tiny.write_rows(folder / "pairs.jsonl", rows)
    settings = {"model_name_or_path": folder / "model", "train_dataset": folder / "pairs.jsonl", "save_steps": 0}
    (metrics,) = train(2, script="dpo", global_batch_size=3, **settings).metrics
    losses = tiny_images.compute_losses(
        tiny_images.load_plainly(folder / "model"), processor, [(*pair, "Yes.") for pair in pairs]
    )
    assert metrics["chosen_logp"] == pytest.approx(-torch.cat(losses).sum().item() / 3, rel=1e-5)
    assert metrics["loss"] == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.parametrize(("num_ranks", "family", "unfrozen"), [(1, "gemma3", ".*"), (2, "qwen3_vl", "merger")])
def test_a_tower_trains_in_16_bits_and_with_recomputing(train, case, num_ranks, family, unfrozen):
    settings, loss, _ = case(family, 3)
    settings = settings | {"dtype": "bf16", "activation_checkpointing": "on", "unfrozen_parameters": unfrozen}
    run = train(num_ranks, reshard="on" if num_ranks > 1 else None, **settings)
    assert run.path["batching"] == "tree"
    assert run.metrics[0]["loss"] == pytest.approx(loss, rel=1e-2)


def test_a_sharded_frozen_tower_is_exported_with_the_trained_model(train, case):
    settings = case("qwen3_5", 3)[0]
    run = train(2, reshard="on", eval_dataset=settings["train_dataset"], **settings)
    losses = tiny_images.compute_losses(
        tiny_images.load_plainly(run.folder / "final"), case.save("qwen3_5")[1], ROWS[3:]
    )
    assert run.metrics[-1]["eval_3_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


@contextlib.contextmanager
def note_rehearsal(world, run):
    add = rehearsal._add_pictures

    def note(*arguments):
        run.notes["pictures"] = len((batch := add(*arguments)).pictures)
        return batch

    with mock.patch.object(rehearsal, "ROOMY", 0), mock.patch.object(rehearsal, "_add_pictures", note):
        yield


def test_the_rehearsal_and_the_estimate_count_the_tower(train, case, capsys):
    settings = case("qwen3_vl")[0]
    assert train(faults=[(note_rehearsal,)], **settings).notes["pictures"] == 1
    assert train(faults=[(note_rehearsal,)], unfrozen_parameters="visual", **settings).notes["pictures"] > 3
    words = [f"--{name}={value}" for name, value in settings.items()]
    for more, line in (([], "3 encoded, and then read"), (["--unfrozen_parameters=visual"], "6 encoded, as the tower")):
        sft.main([*words, *more, "--estimate", "--num_gpus=1", "--num_train_epochs=2"])
        assert line in capsys.readouterr().out


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_the_plan_knows_what_a_trained_tower_keeps(case, family):
    folder, processor = case.save(family)
    model, sizes = tiny_images.load_plainly(folder / "model"), {}
    picture = make_picture(tiny_images.draw_picture(0), Processor.wrap(processor))
    weights = {weight.data_ptr() for weight in model.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Tower(model, torch.float32, torch.device("cpu")).name_inputs([picture], torch.tensor([picture.token_ids]))
    assert 0.8 < measure_tower(model, picture, 4).kept_bytes / sum(sizes.values()) < 1.7


def make_sample(digest=None, num_slots=4, tail=(7, 8, 9), secret=None):
    ids = np.array([5, 6, *[3] * num_slots * bool(digest), *tail], dtype=np.int32)
    picture = Picture(
        digest=digest, width=1, height=1, token_ids=(3,) * num_slots, slot_id=3, shapes={"pixel_values": (100,)},
        sizes={}, processor=None, read=None, start=2, secret=secret,
    )  # fmt: skip
    return Sample(ids, np.arange(len(ids)) == len(ids) - 1, pictures=(picture,) if digest else ())


def test_only_equal_pictures_merge():
    batch = pack([make_sample("a"), make_sample("b"), make_sample("a", tail=(9, 9))], "tree")
    assert batch.num_tokens == 2 + (4 + 3 + 2) + (4 + 3)
    assert sorted(picture.digest for picture in batch.pictures) == ["a", "b"]


def test_dealing_evens_out_the_tower():
    samples = [*map(make_sample, "abcd"), *(make_sample(tail=[number] * 7) for number in range(10, 14))]

    def count_pictures(pixel_cost):
        by_rank = assign(samples, Packing("tree", 64, pixel_cost=pixel_cost), 2)[1]
        return [sum(len(samples[index].pictures) for part in parts for index in part.indices) for parts in by_rank]

    assert count_pictures(0.0) != [2, 2] and count_pictures(1.0) == [2, 2]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 100])
def test_long_images_see_both_ways_in_every_kernel(window):
    tree = pack([make_sample("a", 300), make_sample("a", 300, [9] * 200), make_sample("b", 150)], "tree").tree
    places, reach = np.arange(len(tree.depths)), Reach(window, both_ways=True)
    same_image = tree.last_slots == tree.last_slots[:, None]
    visible = ((places <= places[:, None]) & (places[:, None] < tree.ends)) | same_image
    visible &= tree.depths > tree.depths[:, None] - (window or len(places))
    states = torch.randn(3, 1, 2, len(places), 8).unbind()
    expected = torch.nn.functional.scaled_dot_product_attention(*states, torch.from_numpy(visible)).transpose(1, 2)
    for kernel in ("blocks", "flex_attention"):
        found, _ = attention.attend(None, *states, reach, tree_attention=TreeAttention(tree, kernel, World()))
        torch.testing.assert_close(found, expected)
    mask = TreeAttention(tree, "flex_attention", World()).block_mask(reach).to_dense()[0, 0].numpy()
    queries, keys = np.nonzero(visible)
    assert mask[queries // 128, keys // 128].all()  # a GPU's kernel skips the other blocks


def test_the_cache_keeps_its_budget_and_its_secrets(tmp_path, capsys):
    features = {"pooler_output": [torch.full((10_000,), 1.5)]}
    pictures = [make_sample(digest, secret=b"secret").pictures[0] for digest in "abcdef"]
    cache = FeatureCache(tmp_path, "tower", most_bytes=150_000)
    for picture in pictures:
        cache.write(picture, features)
    assert [cache.read(picture) is not None for picture in pictures] == [True] * 3 + [False] * 3
    assert "is full" in capsys.readouterr().err
    assert not any(np.full(4, 1.5, np.float32).tobytes() in path.read_bytes() for path in tmp_path.iterdir())
    assert cache.read(dataclasses.replace(pictures[0], secret=None)) is None
    assert FeatureCache(tmp_path, "tower", most_bytes=150_000).read(pictures[0])["pooler_output"][0][0] == 1.5
    other = FeatureCache(tmp_path, "another tower", most_bytes=150_000)
    assert other.read(pictures[0]) is None and len(list(tmp_path.iterdir())) == 1  # it has made room


def test_the_slot_is_the_token_that_fills_the_image_whatever_the_processor_calls_so(case):
    """Llama 4's and Molmo 2's processors name the placeholder."""
    loaded = case.save("llava")[1]
    marker, slot = (loaded.tokenizer.convert_tokens_to_ids(token) for token in ("<image>", "<image_patch>"))
    with mock.patch.object(type(loaded), "replace_image_token", lambda *_, **__: "<image>" + "<image_patch>" * 4):
        layout = Processor.wrap(loaded).lay_out(64, 64)
    assert (layout.slot_id, layout.token_ids) == (slot, (marker, *[slot] * 4))


def test_a_processor_that_numbers_its_images_takes_only_one(case):
    """As MiniCPM-V's does. Alone, the second image would be trained with the first one's number."""
    loaded = case.save("llava")[1]
    assert Processor.wrap(loaded).takes_each_alone
    with mock.patch.object(type(loaded), "replace_image_token", lambda _, __, image_idx, **___: f"{image_idx}<image>"):
        assert not Processor.wrap(loaded).takes_each_alone


def test_a_processor_that_adds_tokens_of_its_own_is_refused(case):
    """As Emu3's does. The model would train on other tokens than it is later given."""
    loaded = case.save("llava")[1]
    call = type(loaded).__call__

    def add_bos(self, text, **others):
        return call(self, text=[f"<bos>{text[0]}"], **others)

    with mock.patch.object(type(loaded), "__call__", add_bos), pytest.raises(UserError, match="adds tokens"):
        Processor.wrap(loaded).lay_out(64, 64)


def test_a_trained_tower_keeps_its_batch_norms_statistics(case):
    """FastVLM's tower has some."""
    folder, processor = case.save("llava")
    model, norm = tiny_images.load_plainly(folder / "model"), torch.nn.BatchNorm1d(16)
    model.model.multi_modal_projector.act = norm
    picture = make_picture(tiny_images.draw_picture(0), Processor.wrap(processor))
    Tower(model.train(), torch.float32, torch.device("cpu")).name_inputs([picture], torch.tensor([picture.token_ids]))
    assert not norm.running_mean.any()


def test_a_processor_that_hides_its_images_tokens_is_refused():
    require_replacements(transformers.LlavaProcessor)
    with pytest.raises(UserError, match="Blip2Processor does not say which tokens stand for an image"):
        require_replacements(transformers.Blip2Processor)


def test_a_model_that_needs_a_mask_for_its_positions_gets_one(train, case):
    """Without one, Qwen3-Omni numbers an image's tokens like text, in the self-check's reference too."""
    settings, loss, _ = case("qwen3_omni_moe_thinker", 3)
    assert train(batching="padded", **settings).metrics[0]["loss"] == pytest.approx(loss, rel=1e-5)
