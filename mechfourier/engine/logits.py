"""Loss and top token from logits over a large vocabulary."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

_BLOCK = 256


def loss_and_top(
    logits: Float[Tensor, "row token"], targets: Int[Tensor, " row"]
) -> tuple[Float[Tensor, " row"], Int[Tensor, " row"]]:
    return cross_entropy(logits, targets.to(logits.device), reduction="none"), top_tokens(logits)


def top_tokens(logits: Float[Tensor, "row token"]) -> Int[Tensor, " row"]:
    """`argmax`, by way of each block's maximum: torch finds a maximum ten times as fast as its index."""
    size, whole = logits.shape[1], logits.shape[1] // _BLOCK * _BLOCK
    if whole < 4 * _BLOCK or not len(logits):
        return logits.argmax(-1)
    maxima = torch.cat([logits[:, :whole].unflatten(1, (-1, _BLOCK)).amax(-1), logits[:, -_BLOCK:].amax(-1, True)], 1)
    starts = (maxima.argmax(-1, keepdim=True) * _BLOCK).clamp(max=size - _BLOCK)
    return starts[:, 0] + logits.gather(1, starts + torch.arange(_BLOCK, device=logits.device)).argmax(-1)
