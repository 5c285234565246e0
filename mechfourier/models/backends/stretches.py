"""Attention over a long text, a stretch of queries at a time, so that no whole pattern is ever held."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mechfourier.models.backends.base import Backend
from mechfourier.models.backends.torch_internals import around_call
from mechfourier.models.versions import cache_argument

LONGEST_WHOLE = 1024
"""A text of up to this many tokens has its patterns computed at once."""
_STRETCH = 256  # A stretch's pattern is as large as that of this many queries with all the keys.
_POSITIONS = {"position_ids", "cache_position"}
_KNOWN = {"hidden_states", "position_embeddings", "attention_mask", "use_cache", *_POSITIONS}


def is_long(backend: Backend, tokens: Tensor) -> bool:
    """Whether these tokens call for stretches, and this kind of model can run in them."""
    return backend.head == "causal" and tokens.shape[1] > LONGEST_WHOLE and hasattr(backend.blocks[0], "self_attn")


@contextmanager
def in_stretches(backend: Backend) -> Iterator[None]:
    """Run a rotary decoder's attention in stretches. Any other runs as it is.

    Each stretch sees the keys and values of those before it, so a pattern's queries are the last of its keys. The
    model makes the mask and the rotary angles for the whole text, so windows and long-rope act as they always do.
    """
    with ExitStack() as stack:
        for block in backend.blocks:
            if (attention := getattr(block, "self_attn", None)) is not None:
                stack.enter_context(around_call(attention, _stretched))
        yield


def _stretches(length: int) -> Iterator[slice]:
    """Later ones have more keys and so fewer queries. Patterns that kept growing would fragment the heap."""
    start = 0
    while start < length:
        end = (start + math.isqrt(start**2 + 4 * _STRETCH * length)) // 2
        yield slice(start, end)
        start = end


def _stretched(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    mask, angles = kwargs.get("attention_mask"), kwargs.get("position_embeddings")
    is_plain = all(value is None or value is False or name in _KNOWN for name, value in kwargs.items())
    if args or not is_plain or cache_argument() not in kwargs or mask is None or not isinstance(angles, tuple):
        return call(*args, **kwargs)
    cache, outputs = DynamicCache(), []
    for own in _stretches(kwargs["hidden_states"].shape[1]):
        part: dict[str, Any] = {name: kwargs[name][..., own] for name in kwargs.keys() & _POSITIONS}
        part["hidden_states"] = kwargs["hidden_states"][:, own]
        part["position_embeddings"] = tuple(x[:, own] for x in angles)
        part["attention_mask"] = mask[..., own, : own.stop]
        outputs.append(call(**kwargs | part | {cache_argument(): cache})[0])
    return torch.cat(outputs, dim=1), None
