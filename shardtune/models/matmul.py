"""Large matrix products, by the faster of the CPU's libraries."""

from torch import Tensor


def multiply(left: Tensor, right: Tensor) -> Tensor:
    return left @ right
