"""A reward for `--reward examples/brevity.py:is_brief`. It is called as TRL calls one, with an item for each reply."""


def is_brief(completion_ids: list[list[int]], **columns: object) -> list[float]:
    """Near 1 for a reply of a few tokens, and 0 from 16 on."""
    return [max(0.0, 1 - len(ids) / 16) for ids in completion_ids]
