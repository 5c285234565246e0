"""Remembering what was computed from a model's weights, for as long as they stay the same."""

import hashlib
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar

from torch import Tensor

_KEPT = 16
Value = TypeVar("Value")


def by_content(function: Callable[..., Value]) -> Callable[..., Value]:
    """Cache a function of a CPU tensor by the tensor's bytes, so that changed weights never get a stale answer."""
    kept: dict[Any, Value] = {}

    @wraps(function)
    def remembered(tensor: Tensor, *others: Hashable) -> Value:
        key = (hashlib.sha256(tensor.contiguous().numpy().data).digest(), tensor.shape, others)
        value = kept.pop(key) if key in kept else function(tensor, *others)
        kept[key] = value
        if len(kept) > _KEPT:
            del kept[next(iter(kept))]
        return value

    return remembered
