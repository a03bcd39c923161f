"""An image-text model that cannot be trained gets one error that says so."""

from unittest import mock

import pytest
import transformers
from support import tiny
from support.pictures import needs_images

from benchmarks import tiny_images
from shardtune.data.processor import Processor
from shardtune.errors import UserError
from shardtune.files.faults import BadRow

pytestmark = needs_images


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    tiny_images.save_pictures(folder)
    tiny.write_rows(folder / "rows.jsonl", [tiny_images.write_row(*tiny_images.ROWS[0])])
    return folder, tiny_images.save_tiny("llava", folder / "model")


def break_forward(world, run, when):
    forward = transformers.LlavaModel.forward

    def fail(self, *args, **inputs):
        faults = {
            "on pixels": inputs.get("pixel_values") is not None,  # as Ovis 2.5 does
            "on features": bool(inputs.get("mm_encoder_outputs")),  # as DeepSeek-VL's hybrid does
            "in training": self.training,  # as Molmo 2 does
        }
        if faults[when]:
            raise KeyError("missing")
        return forward(self, *args, **inputs)

    return mock.patch.object(transformers.LlavaModel, "forward", fail)


@pytest.mark.parametrize("when", ["on pixels", "on features", "in training"])
def test_a_family_that_fails_a_check_is_named(train, llava, when):
    settings = {"model_name_or_path": llava[0] / "model", "train_dataset": llava[0] / "rows.jsonl", "max_length": 512}
    run = train(faults=[(break_forward, when)], fails="This llava model cannot be trained on images", **settings)
    assert "KeyError: 'missing'" in run.error and "causal" not in run.error


def test_a_processor_that_takes_no_placeholder_is_refused_and_an_odd_size_is_a_bad_row(llava):
    """Fuyu's and HunyuanVL's fail on every image."""
    loaded = llava[1]
    call = type(loaded).__call__

    def refuse_narrow(self, images, **others):
        if images[0].width < 10:
            raise ValueError("too narrow")
        return call(self, images=images, **others)

    with mock.patch.object(type(loaded), "__call__", refuse_narrow), pytest.raises(BadRow, match="2 by 64 pixels"):
        Processor.wrap(loaded).lay_out(2, 64)
    with (
        mock.patch.object(type(loaded), "__call__", side_effect=ValueError("needs markers")),
        pytest.raises(UserError, match=r"LlavaProcessor cannot put an image where a chat has it .* Use another model"),
    ):
        Processor.wrap(loaded).lay_out(64, 64)
