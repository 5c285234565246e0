"""When two computations of the same thing count as equal."""

import torch
from torch import Tensor


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than a model in `dtype` rounds, ignoring a constant along the last axis."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (x - x.mean(-1, keepdim=True) for x in (ours.float().cpu(), theirs.float().cpu()))
    tolerance = {torch.bfloat16: 1e-1, torch.float16: 2e-2}.get(dtype, 2e-3)
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())


def widened(x: Tensor) -> Tensor:
    """At least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
