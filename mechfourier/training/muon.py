"""Muon for LoRA factors, in fp32.

`torch.optim.Muon` orthogonalises in bf16, one matrix at a time, which is slow on CPUs without bf16 units.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)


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
                    velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                    velocity.mul_(group["momentum"]).add_(weight.grad)
                    alike[weight.shape, weight.device].append((weight, weight.grad + group["momentum"] * velocity))
            for (shape, _), pairs in alike.items():
                updates = orthogonalise(torch.stack([update for _, update in pairs]).float())
                for (weight, _), update in zip(pairs, updates, strict=True):
                    weight.sub_(update.to(weight.dtype), alpha=group["lr"] * 0.2 * max(shape) ** 0.5)
