"""Models that differ where no sample of their weights looks."""

import shutil

from safetensors.torch import load_file, save_file


def copy_with_a_change(model, folder, name="model.embed_tokens.weight"):
    """Change the tensor's later values, which no sample reads."""
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    weights[name].view(-1)[300:] *= 1.5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
