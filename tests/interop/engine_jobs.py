"""What runs inside either engine's environment: a loop over the tests' jobs, and an account of the loaded tensors."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file


def answer_jobs(run):
    """Each line of input names a job's folder. A fork runs it, since importing takes longer than starting a model."""
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        if not os.fork():
            with (folder / "log").open("w") as log:
                os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
                try:
                    result = run(**json.loads((folder / "job.json").read_text()))
                    (folder / "result.json").write_text(json.dumps(result))
                except BaseException:
                    traceback.print_exc()
                sys.stdout.flush(), sys.stderr.flush()
                os._exit(0)
        os.wait()
        print("answered", flush=True)


def forgo_pinning():
    """Each engine asks for pinned memory somewhere without a look at the device, and only a GPU's driver has any."""
    for name in ("tensor", "zeros", "empty", "empty_like"):
        make = getattr(torch, name)
        setattr(torch, name, lambda *args, make=make, pin_memory=False, **kwargs: make(*args, **kwargs))
    torch.Tensor.pin_memory = lambda self: self


def audit(models, folders):
    """Return the files' tensors that are nowhere in the models, and the models' weights that came from no file.

    Engines rename, fuse and pad tensors, so they are known by their values, which are random. A power of two, such as
    the scale of a LoRA, leaves a value's mantissa alone.
    """

    def join(tensors):
        return torch.cat([tensor.detach().float().flatten() for tensor in tensors]).frexp().mantissa.unique()

    def list_absent(tensors, values):
        return [name for name, tensor in tensors.items() if not torch.isin(join([tensor]), values).all()]

    files = [file for folder in folders for file in Path(folder).glob("*.safetensors")]
    stored = {f"{file.parent.name}/{name}": tensor for file in files for name, tensor in load_file(file).items()}
    stored = {name: tensor for name, tensor in stored.items() if tensor.is_floating_point()}
    weights = dict(torch.nn.ModuleList(models).named_parameters())
    weights = {name: weight for name, weight in weights.items() if weight.is_floating_point()}
    held = [value for model in models for module in model.modules() for value in vars(module).values()]
    held = [each for value in held for each in (value if isinstance(value, list | tuple) else [value])]
    return {
        "unplaced": list_absent(stored, join([*weights.values(), *filter(torch.is_tensor, held)])),
        "unloaded": list_absent(weights, join([*stored.values(), torch.zeros(1)]))
        + [name for name, weight in weights.items() if weight.ndim > 1 and not weight.any()],
    }
