"""Putting rounders into a model's linear layers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mechfourier.core.edit import IsActive, Rewiring
from mechfourier.core.errors import MechFourierError
from mechfourier.interventions.quantization.formats import Format, as_format
from mechfourier.interventions.quantization.layers import never_ran
from mechfourier.interventions.quantization.rounding import Rounder
from mechfourier.models.backends import Backend, Parts
from mechfourier.models.backends.linear import Multiply, Product
from mechfourier.models.backends.storage import caching_modules, through_cache
from mechfourier.models.devices import free_memory
from mechfourier.models.hooks import tapped
from mechfourier.models.record import record_of


class _NoGradient(torch.autograd.Function):
    """A zero that depends on its arguments, and fails any backward pass that would reach them."""

    @staticmethod
    def forward(_context: Any, *sources: Tensor) -> Tensor:
        return sources[-1].new_zeros(())

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> Any:
        raise MechFourierError(
            "Rounding has no gradient, so a backward pass cannot go through mf.quantized. "
            "Take gradients outside its `with mf.patched(...)` block, or name the layers on their way in keep=."
        )


def _without_gradient(output: Tensor, *sources: Tensor) -> Tensor:
    is_tracked = torch.is_grad_enabled() and any(source.requires_grad for source in sources)
    return output + _NoGradient.apply(*sources) if is_tracked else output


class _Held:
    """A rounding of weights, whose results are kept for as long as their source lives and is not written to."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function, self._by_source = function, WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self._function,)

    def __call__(self, weight: Tensor, *, is_step: bool = False) -> Tensor:
        """A write through `.data` shows only in the values. Reading those would double the cost of a decoding step."""
        views = self._by_source.setdefault(weight if weight._base is None else weight._base, {})
        version = weight.data_ptr(), weight.shape, weight.is_inference() or weight._version
        held_version, held_sums, rounded = views.get(weight.storage_offset(), [None] * 3)
        sums = held_sums if is_step and version == held_version else weight.detach().sum(1, dtype=torch.float32)
        if version != held_version or not (sums is held_sums or sums.equal(held_sums)):
            views[weight.storage_offset()] = version, sums, (rounded := self._function(weight))
        return rounded


def _has_room(backend: Parts, copies: int = 1) -> bool:
    """Whether so many copies of the weights, in at least fp32, take under half of the memory that is free."""
    size = sum(weight.numel() for weight in backend.model.parameters()) * max(backend.dtype.itemsize, 4)
    return 2 * copies * size < free_memory(backend.device)


def remembering(formats: Iterable[Any], parts: Parts) -> list[Format]:
    """These formats, each of which rounds a matrix only once however many recipes it is in, if there is room.

    Args:
        formats: Names or functions.
        parts: Those of the model that they will round.
    """
    chosen = list(map(as_format, formats))
    return [replace(own, weights=_Held(own.weights)) for own in chosen] if _has_room(parts, len(chosen)) else chosen


def rounding(
    backend: Backend, rounders: Iterable[Rounder], cache: Mapping[str, Format], blocks: Sequence[int], label: str
) -> Rewiring:
    """Round these layers, and the "keys" and "values" that `cache` names in these blocks.

    A `patched` block may run many passes, so it holds the rounded weights if there is room. A condition of an analysis
    is applied for one pass, and rounds each matrix as it is used.
    """
    record, rounders = record_of(backend.model), list(rounders)
    attentions = {own: block for block in (blocks if cache else ()) for own in caching_modules(backend, block)}
    has_run: set[Any] = set()
    due: dict[int, dict[Any, str]] = defaultdict(dict)  # For each block, the names of what it must have run.
    for layer in (rounder.layer for rounder in rounders):
        due[layer.layer] |= dict.fromkeys(layer.products, layer.name)
    for attention, block in attentions.items():
        due[block][attention] = f"the key-value cache of layer {block}"

    def round_product(
        is_active: IsActive,
        product: Product,
        rounder: Rounder,
        held: _Held | None,
        x: Tensor,
        weight: Tensor,
        multiply: Multiply,
    ) -> Tensor:
        if not is_active():
            return multiply(x, weight)
        has_run.add(product)
        is_step = x.shape[-2 if x.is_floating_point() else -1] <= weight.shape[:-2].numel()  # One row an expert.
        with torch.no_grad():
            rounded = rounder.weights(weight, product) if held is None else held(weight, is_step=is_step)
            output = multiply(rounder.inputs(x), rounded)
        return _without_gradient(output, x, weight)

    def round_stored(is_active: IsActive, attention: Any, kind: str, x: Tensor) -> Tensor:
        has_run.add(attention)
        if not is_active() or kind not in cache:
            return x
        rows = x.detach().flatten(2).flatten(0, 1)  # A token's heads make one row, as in llama.cpp.
        cache[kind].require_fit(rows.shape[1], f"the {kind}")
        return _without_gradient(cache[kind].weights(rows).to(x.dtype).reshape(x.shape), x)

    def check_block(is_active: IsActive, block: int, _output: Any) -> None:
        for part, name in due[block].items():
            if is_active() and part not in has_run:
                raise never_ran(name)
            has_run.discard(part)

    @contextmanager
    def applied(is_active: IsActive) -> Iterator[None]:
        holds = record.running is None and _has_room(backend)
        with ExitStack() as stack:
            for rounder in rounders:
                for product in rounder.layer.products:
                    held = _Held(partial(rounder.weights, product=product)) if holds else None
                    stack.enter_context(product.through(partial(round_product, is_active, product, rounder, held)))
            for attention in attentions:
                stack.enter_context(through_cache(backend, attention, partial(round_stored, is_active, attention)))
            for block in due.keys() & range(backend.n_layers):
                stack.enter_context(tapped(backend, backend.blocks[block], partial(check_block, is_active, block)))
            yield

    return Rewiring(applied, label, min(max(min(due, default=0), 0), backend.n_layers - 1))
