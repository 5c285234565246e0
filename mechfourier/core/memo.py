"""Remembering what was computed from a model's weights, for as long as they stay the same."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from cachetools import LRUCache, cached
from torch import Tensor
from xxhash import xxh3_128_digest

Value = TypeVar("Value")


def by_content(function: Callable[..., Value]) -> Callable[..., Value]:
    """Cache a function of a CPU tensor by the tensor's bytes, so that changed weights never get a stale answer."""
    return cached(LRUCache(maxsize=16), key=_key)(function)


def _key(tensor: Tensor, *others: Hashable) -> Hashable:
    return xxh3_128_digest(tensor.contiguous().numpy().data), tensor.shape, tensor.dtype, others
