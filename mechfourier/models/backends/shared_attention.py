"""Attention for many copies of a batch, which all read the one set of their prefixes' keys and values."""

from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface

SHARED_ATTENTION = "mechfourier_shared"
FEWEST_COPIES = 8  # With fewer, the single kernel gains more than copying the prefixes costs.


def _attend(
    module: nn.Module,
    queries: Float[Tensor, "row query_head tail width"],
    keys: Float[Tensor, "row head tail width"],
    values: Float[Tensor, "row head tail width"],
    bias: Float[Tensor, "row 1 tail seen"],
    *,
    prefix_cache: Any,
    scaling: float,
    **_: Any,
) -> tuple[Float[Tensor, "row tail query_head width"], None]:
    """`keys` and `values` are the tails' own. Each row is a copy of one tree, whose prefixes are in the cache."""
    kept = prefix_cache.layers[module.layer_idx]
    trees, heads, length, _width = kept.keys.shape
    tail = queries.shape[2]
    # t is a tree, h a head, c a copy, g one of the query heads that share h, q a query and k a key.
    queries = rearrange(queries * scaling, "(c t) (h g) q d -> t h c (g q) d", t=trees, h=heads).contiguous()
    keys, values = (rearrange(x, "(c t) h k d -> t h c k d", t=trees) for x in (keys, values))
    scores = torch.cat([einsum(queries, kept.keys, "t h c q d, t h k d -> t h c q k"), queries @ keys.mT], dim=-1)
    scores.unflatten(3, (-1, tail)).add_(bias[:trees, :, None, None])
    on_prefix, on_tail = scores.softmax(-1).split([length, tail], dim=-1)
    mixed = einsum(on_prefix, kept.values, "t h c q k, t h k d -> t h c q d") + on_tail @ values
    return rearrange(mixed, "t h c (g q) d -> (c t) q (h g) d", q=tail).contiguous(), None


AttentionInterface.register(SHARED_ATTENTION, _attend)
