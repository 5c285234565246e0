"""Reading a norm by what it computes, since neither its name nor its attributes say which kind it is."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.models.precision import agree_in_one_step


@dataclass(frozen=True)
class Norm:
    """`gain * (x - mean) / sqrt(variance + eps) + bias`, with the weights in float64 on the CPU.

    Attributes:
        centres: It subtracts the mean, as a LayerNorm does and an RMSNorm does not.
    """

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool
    eps: float

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        spread = x - x.mean(-1, keepdim=True) if self.centres else x
        return self.gain * spread / (spread.square().mean(-1, keepdim=True) + self.eps).sqrt() + self.bias


def identify_norm(
    compute: Callable[[Tensor], Tensor], weight: Tensor | None, bias: Tensor | None, eps: float, width: int
) -> Norm | None:
    """The LayerNorm or RMSNorm that `compute` is, with `weight` or one plus it as its gain. None if it is neither."""
    weight = torch.ones(width) if weight is None else weight
    bias = torch.zeros(width) if bias is None else bias
    if weight.shape != (width,) or bias.shape != (width,):
        return None
    # Its mean is as large as its spread, so that no rounding can hide a centring. Every precision holds it exactly.
    trial = (torch.arange(width, dtype=torch.float64) % 4)[None, None]
    output = compute(trial)
    if output.shape != trial.shape:
        return None
    kinds = [
        Norm(weight.cpu().double() + offset, bias.cpu().double(), centres, eps)
        for centres, offset in product((True, False), (0, 1))
    ]
    nearest = min(kinds, key=lambda norm: float((norm(trial) - output.cpu()).nan_to_num().norm()))
    is_broken = not output.isfinite().all()  # A run names the place of a NaN better.
    return nearest if is_broken or agree_in_one_step(nearest(trial), output, output.dtype) else None
