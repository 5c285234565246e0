"""Remembering what was computed from a model's weights, for as long as they stay the same."""

import hashlib
from collections.abc import Callable, Hashable
from typing import TypeVar

from cachetools import LRUCache, cached
from torch import Tensor

Value = TypeVar("Value")


def by_content(function: Callable[..., Value]) -> Callable[..., Value]:
    """Cache a function of a CPU tensor by the tensor's bytes, so that changed weights never get a stale answer."""
    return cached(LRUCache(maxsize=16), key=_key)(function)


def _key(tensor: Tensor, *others: Hashable) -> Hashable:
    return hashlib.sha256(tensor.contiguous().numpy().data).digest(), tensor.shape, tensor.dtype, others
