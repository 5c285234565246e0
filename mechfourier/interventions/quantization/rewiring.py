"""Putting rounders into a model's linear layers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mechfourier.core.edit import Rewiring
from mechfourier.core.errors import MechFourierError
from mechfourier.interventions.quantization.layers import never_ran
from mechfourier.interventions.quantization.rounding import Rounder
from mechfourier.models.backends import Backend
from mechfourier.models.backends.linear import LinearLayer, Multiply, Product
from mechfourier.models.devices import free_memory
from mechfourier.models.hooks import tapped
from mechfourier.models.record import record_of


class _NoGradient(torch.autograd.Function):
    """A zero that depends on its arguments, and fails any backward pass that would reach them."""

    @staticmethod
    def forward(_context: Any, x: Tensor, weight: Tensor) -> Tensor:
        return weight.new_zeros(())

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> Any:
        raise MechFourierError(
            "Rounding has no gradient, so a backward pass cannot go through mf.quantized. "
            "Take gradients outside its `with mf.patched(...)` block, or name the layers on their way in keep=."
        )


class _Held:
    """One product's rounded weights, kept for as long as their source lives and is not written to."""

    def __init__(self, rounder: Rounder) -> None:
        self._rounder, self._by_source = rounder, WeakIdKeyDictionary()

    def __call__(self, weight: Tensor, *, is_step: bool) -> Tensor:
        """A write through `.data` shows only in the values. Reading those would double the cost of a decoding step."""
        source = weight if weight._base is None else weight._base
        version = weight.data_ptr(), weight.is_inference() or weight._version
        held_version, held_sums, rounded = self._by_source.get(source, [None] * 3)
        sums = held_sums if is_step and version == held_version else weight.sum(1, dtype=torch.float32)
        if version != held_version or not (sums is held_sums or sums.equal(held_sums)):
            self._by_source[source] = version, sums, (rounded := self._rounder.weights(weight))
        return rounded


def _has_room(backend: Backend) -> bool:
    """Whether a copy of the weights, in at least fp32, takes under half of the memory that is free."""
    size = sum(weight.numel() for weight in backend.model.parameters()) * max(backend.dtype.itemsize, 4)
    return 2 * size < free_memory(backend.device)


def rounding(backend: Backend, layers: Sequence[LinearLayer], rounders: Mapping[str, Rounder], label: str) -> Rewiring:
    """Round these layers.

    A `patched` block may run many passes, so it holds the rounded weights if there is room. A condition of an analysis
    is applied for one pass, and rounds each matrix as it is used.
    """
    record = record_of(backend.model)
    has_run: set[Product] = set()

    def round_product(
        product: Product, rounder: Rounder, held: _Held | None, x: Tensor, weight: Tensor, multiply: Multiply
    ) -> Tensor:
        if rewiring not in record.changes:
            return multiply(x, weight)
        has_run.add(product)
        with torch.no_grad():
            rounded = rounder.weights(weight) if held is None else held(weight, is_step=x.shape[-2] == 1)
            output = multiply(rounder.inputs(x), rounded)
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return output + _NoGradient.apply(x, weight)
        return output

    def check_block(own: Sequence[LinearLayer], _output: Any) -> None:
        for layer in own:
            if rewiring in record.changes and not has_run.issuperset(layer.products):
                raise never_ran(layer)
            has_run.difference_update(layer.products)

    @contextmanager
    def applied() -> Iterator[None]:
        by_block: dict[int, list[LinearLayer]] = {}
        holds = record.running is None and _has_room(backend)
        with ExitStack() as stack:
            for layer in layers:
                by_block.setdefault(layer.layer, []).append(layer)
                for product in layer.products:
                    rounder = rounders[layer.name]
                    held = _Held(rounder) if holds else None
                    stack.enter_context(product.through(partial(round_product, product, rounder, held)))
            for index, own in by_block.items():
                stack.enter_context(tapped(backend, backend.blocks[index], partial(check_block, own)))
            yield

    rewiring = Rewiring(applied, label, min((layer.layer for layer in layers), default=0))
    return rewiring
