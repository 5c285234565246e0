"""Loss and top token from logits over a large vocabulary."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

_BLOCK = 256
_MOST_AT_ONCE = 8_000_000  # Under 32 MiB, from which glibc maps every block afresh.
_ENOUGH_ROWS = 128  # Fewer would spend their time reading the unembedding.
_IN_CACHE = 2**18


def chunks(rows: int, vocabulary: int) -> Iterator[slice]:
    """Even stretches of some rows of logits, each small enough to hold a few times over."""
    count = max(1, -(-rows // max(_ENOUGH_ROWS, _MOST_AT_ONCE // vocabulary)))
    return (slice(rows * part // count, rows * (part + 1) // count) for part in range(count))


def loss_and_top(
    logits: Float[Tensor, "row token"], targets: Int[Tensor, " row"]
) -> tuple[Float[Tensor, " row"], Int[Tensor, " row"]]:
    """The cross-entropy and the top token, whose 1 stays out of the sum, where it would round a tiny loss away."""
    top = top_tokens(logits)[:, None]
    best, wanted = logits.gather(1, top), logits.gather(1, targets.to(logits.device)[:, None])
    rows = max(1, _IN_CACHE // logits.shape[1] if logits.is_cpu else len(logits))
    parts = zip(logits.split(rows), best.split(rows), top.split(rows), strict=True)
    others = torch.cat([(own - most).scatter_(1, place, -torch.inf).exp_().sum(1) for own, most, place in parts])
    return others.log1p() + (best - wanted)[:, 0], top[:, 0]


def top_tokens(logits: Float[Tensor, "row token"]) -> Int[Tensor, " row"]:
    """`argmax`, by way of each block's maximum: torch finds a maximum ten times as fast as its index."""
    size, whole = logits.shape[1], logits.shape[1] // _BLOCK * _BLOCK
    if whole < 4 * _BLOCK or not len(logits):
        return logits.argmax(-1)
    maxima = torch.cat([logits[:, :whole].unflatten(1, (-1, _BLOCK)).amax(-1), logits[:, -_BLOCK:].amax(-1, True)], 1)
    starts = (maxima.argmax(-1, keepdim=True) * _BLOCK).clamp(max=size - _BLOCK)
    return starts[:, 0] + logits.gather(1, starts + torch.arange(_BLOCK, device=logits.device)).argmax(-1)
