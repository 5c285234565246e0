"""When two computations of the same thing count as equal."""

import torch
from torch import Tensor

_TOLERANCE = 2e-3
_HALF_PRECISION_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2}
_ROUNDINGS_IN_A_STEP = 1.5  # In units of the precision's eps. Real models in bf16 reach about 0.5.


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype, *, up_to_constant: bool = False) -> bool:
    """Whether two tensors differ by no more than rounding. One that holds a NaN or an infinity agrees with nothing.

    Args:
        ours: The values to check.
        theirs: The values that they should equal. The difference is measured against the norm of these.
        dtype: The precision of the model that computed them, which sets the tolerance.
        up_to_constant: Whether to ignore a constant along the last axis, as a softmax over logits does. An axis of
            length one is compared as it is, since nothing would be left of it.
    """
    if ours.shape != theirs.shape:
        return False
    ours, theirs = widened(ours.detach().cpu()), widened(theirs.detach().cpu())
    if not (ours.isfinite().all() and theirs.isfinite().all()):
        return False
    if up_to_constant and ours.ndim > 0 and ours.shape[-1] > 1:
        ours, theirs = ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True)
    tolerance = _HALF_PRECISION_TOLERANCES.get(dtype, _TOLERANCE)
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())


def agree_in_one_step(ours: Tensor, theirs: Tensor, dtype: torch.dtype, *, terms: Tensor | None = None) -> bool:
    """`agree` for the result of one sum, norm or product, which has no layers behind it for rounding to grow in.

    Args:
        ours: The values to check.
        theirs: The values that they should equal.
        dtype: The precision of the model that computed them.
        terms: The values that were rounded, if those may be much larger than the result.
    """
    if not agree(ours, theirs, dtype):
        return False
    error = (ours.detach().cpu().double() - theirs.detach().cpu().double()).norm()
    tolerance = max(_TOLERANCE, _ROUNDINGS_IN_A_STEP * torch.finfo(dtype).eps)
    return bool(error <= tolerance * (theirs if terms is None else terms).detach().cpu().double().norm())


def widened(x: Tensor) -> Tensor:
    """At least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
