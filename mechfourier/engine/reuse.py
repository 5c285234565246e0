"""What one run of some prompts leaves for the next, for as long as the model is known to stay as it is."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from cachetools import LRUCache

from mechfourier.models.backends import Backend
from mechfourier.models.backends.prefixes import Store
from mechfourier.models.record import active_changes

MOST_VALUES = 2**28
_KEPT: ContextVar[LRUCache | None] = ContextVar("mechfourier reuse", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    """Keep what runs leave, up to `MOST_VALUES` in all. Nothing shows a change to a weight, so there must be none."""
    outer = _KEPT.get()
    token = _KEPT.set(LRUCache(MOST_VALUES, getsizeof=itemgetter(1)) if outer is None else outer)
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_reusing() -> bool:
    return _KEPT.get() is not None


def recalled(backend: Backend, key: Hashable) -> Any:
    """What was kept under this key while the same changes were active, or None."""
    return _recall(_context(backend, torch.is_inference_mode_enabled()), key)


def keep(backend: Backend, key: Hashable, value: object, size: int) -> None:
    """Keep something that holds `size` values, if there is room. A key of None stands for what is never kept."""
    _keep(_context(backend, torch.is_inference_mode_enabled()), key, value, size)


def prefix_store(backend: Backend) -> Store | None:
    """Keys and values are copied before they are used, so those of a pass without gradients serve one with them."""
    context = _context(backend, "prefixes")
    return Store(partial(_keep, context), partial(_recall, context)) if is_reusing() else None


def forget() -> None:
    if kept := _KEPT.get():
        kept.clear()


def _context(backend: Backend, kind: Hashable) -> Hashable:
    return backend.model, tuple(active_changes(backend)), kind


def _recall(context: Hashable, key: Hashable) -> Any:
    kept = _KEPT.get()
    return kept.get((context, key), [None])[0] if kept else None


def _keep(context: Hashable, key: Hashable, value: object, size: int) -> None:
    if (kept := _KEPT.get()) is not None and key is not None and size <= kept.maxsize:
        kept[context, key] = value, size
