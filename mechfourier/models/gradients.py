"""Letting a gradient through a model, however it was built."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mechfourier.models.backends import Backend


@contextmanager
def differentiable(backend: Backend) -> Iterator[None]:
    """Record a graph, even under `no_grad` or `inference_mode`, and through a model that was built under those.

    Autograd refuses a tensor that was made in inference mode, so an ordinary one on the same memory stands in for it.
    """
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for module in backend.modules:
            for table in (module._parameters, module._buffers, vars(module)):
                for name, tensor in list(table.items()):
                    if isinstance(tensor, Tensor) and tensor.is_inference():
                        stack.enter_context(_standing_in(table, name))
        yield


@contextmanager
def _standing_in(table: dict[str, Any], name: str) -> Iterator[None]:
    own = table[name]
    stand_in = own.new_empty(0).set_(own.untyped_storage(), own.storage_offset(), own.shape, own.stride())
    if isinstance(own, nn.Parameter):
        stand_in = nn.Parameter(stand_in, requires_grad=False)
    try:
        table[name] = stand_in
        yield
    finally:
        if table[name] is stand_in:  # A module may have renewed a cache of its own meanwhile.
            table[name] = own
