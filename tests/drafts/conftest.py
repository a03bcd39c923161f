import contextlib
import io
import json

import pytest
from support import toy

import infer
from shardtune.options.parse import spell_options


@pytest.fixture(scope="session")
def target(models):
    return models("llama", num_hidden_layers=4)


@pytest.fixture(scope="session")
def draft(train, target):
    """draft(method, num_ranks, **options) runs draft.py on a small draft of that kind."""

    def run(method, num_ranks=1, **settings):
        shape = toy.SHAPES[method]
        if settings.get("draft_model_path"):
            shape = {
                name: value
                for name, value in shape.items()
                if name in ("num_anchors", "feature_noise", "min_completion_tokens")
            }
        usual = {"model_name_or_path": target, "acceptance_steps": 0, "num_train_epochs": 1, "global_batch_size": 5}
        return train(num_ranks, script="draft", method=method, **usual | shape | settings)

    return run


@pytest.fixture(scope="session")
def command():
    """command(name, **options) runs infer.py in this process, and returns the JSON that it prints, if any."""

    def run(name, **settings):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            infer.COMMANDS[name](spell_options(settings))
        return json.loads(output.getvalue() or "null")

    return run
