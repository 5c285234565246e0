"""Putting rounders into a model's linear layers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Rewiring
from mechfourier.core.errors import MechFourierError
from mechfourier.models.backends import Backend
from mechfourier.models.backends.linear import LinearLayer, Multiply, Product
from mechfourier.models.hooks import tapped
from mechfourier.models.record import record_of
from mechfourier.outliers.quantization.layers import never_ran
from mechfourier.outliers.quantization.rounding import Rounder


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


def rounding(backend: Backend, layers: Sequence[LinearLayer], rounders: Mapping[str, Rounder], label: str) -> Rewiring:
    """Round these layers. The weights are rounded anew for each product, so only one matrix is ever held twice."""
    record = record_of(backend.model)
    has_run: set[Product] = set()

    def round_product(product: Product, rounder: Rounder, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
        if rewiring not in record.changes:
            return multiply(x, weight)
        has_run.add(product)
        with torch.no_grad():
            output = multiply(rounder.inputs(x), rounder.weights(weight))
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
        with ExitStack() as stack:
            for layer in layers:
                by_block.setdefault(layer.layer, []).append(layer)
                for product in layer.products:
                    stack.enter_context(product.through(partial(round_product, product, rounders[layer.name])))
            for index, own in by_block.items():
                stack.enter_context(tapped(backend, backend.blocks[index], partial(check_block, own)))
            yield

    rewiring = Rewiring(applied, label, min((layer.layer for layer in layers), default=0))
    return rewiring
