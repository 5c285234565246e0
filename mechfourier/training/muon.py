"""Muon for LoRA factors, in fp32.

`torch.optim.Muon` orthogonalises in bf16, one matrix at a time, which is slow on CPUs without bf16 units. This
takes all matrices of one shape at once. docs/training.md has the timings.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2


def orthogonalise(matrices: Float[Tensor, "n rows cols"], steps: int = 5) -> Float[Tensor, "n rows cols"]:
    """Push every singular value toward 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps).mT
    a, b, c = _QUINTIC
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised and scaled to the size of an AdamW update."""

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[weight.shape, weight.device].append(weight)
            for (shape, _), weights in alike.items():
                directions = torch.stack([self._nesterov(weight, group["momentum"]) for weight in weights])
                size = group["lr"] * _ADAMW_RMS * max(shape) ** 0.5
                for weight, update in zip(weights, orthogonalise(directions.float()), strict=True):
                    weight.sub_(update.to(weight.dtype), alpha=size)

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        """Add the gradient to the weight's velocity, and look one step ahead."""
        velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
        velocity.mul_(momentum).add_(weight.grad)
        return weight.grad + momentum * velocity
