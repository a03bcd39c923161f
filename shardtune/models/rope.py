"""RoPE whose frequencies depend on the longest sequence in a batch, and so would tie one sequence to another."""

from typing import Any


def find_solo_length(config: Any) -> int | None:
    """Return the length beyond which a text model's RoPE changes for everything in a batch."""
    ropes = getattr(config, "rope_parameters", None) or {}
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else config.max_position_embeddings
        for rope in (ropes, *ropes.values())
        if isinstance(rope, dict) and rope.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(lengths, default=None)


def forget_rope_length(model: Any, length: int) -> None:
    """Call this before a sequence of `length`, since dynamic RoPE keeps the frequencies of the longest so far."""
    solo_length = find_solo_length(model.config.get_text_config())
    if solo_length is not None and length >= solo_length:
        for module in model.modules():
            for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                setattr(module, name, 0)
