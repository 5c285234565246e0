"""`mf.zero_weights`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Change, IsActive, Point, Rewiring, as_indices, as_list, check_below
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import abridged
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Backend
from mechfourier.models.backends.linear import Multiply

Entry = tuple[int, int, int]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ZeroWeights(Intervention):
    """What `mf.zero_weights` returns."""

    entries: tuple[Entry, ...]

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self._set(entries=entries)
        self._place(("mlp",), [layer for layer, _, _ in entries], "all")

    def describe(self) -> str:
        return f"zero the weights (layer, row, column) {abridged(self.entries)}"

    def bind(self, backend: Backend) -> Rewiring:
        backend.require_unfolded("Removing weights")
        layers = backend.layers(self.layers)
        places = {layer: self._places_in(backend, layer) for layer in layers}

        def without_them(is_active: IsActive, layer: int, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
            return multiply(x, weight.index_put(places[layer], weight.new_zeros(())) if is_active() else weight)

        @contextmanager
        def applied(is_active: IsActive) -> Iterator[None]:
            with ExitStack() as stack:
                for layer in layers:
                    product = backend.product(Point("neuron", layer))
                    stack.enter_context(product.through(partial(without_them, is_active, layer)))
                yield

        return Rewiring(applied, repr(self), min(layers))

    def controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        layers = tuple(layer for layer, _, _ in self.entries)
        widths = [backend.units(Point("neuron", layer)) for layer in layers]

        def draw(generator: torch.Generator) -> Change:
            rows = torch.randint(backend.d_model, [len(layers)], generator=generator).tolist()
            columns = [int(torch.randint(width, [], generator=generator)) for width in widths]
            return zero_weights(zip(layers, rows, columns, strict=True)).bind(backend)

        return {"random entries": draws.each(("weights", layers), draw)}

    def _places_in(self, backend: Backend, layer: int) -> tuple[Tensor, Tensor]:
        rows, columns = zip(*((row, column) for own, row, column in self.entries if own == layer), strict=True)
        width, height = backend.projection(Point("neuron", layer)).shape
        check_below("rows", rows, height)
        check_below("columns", columns, width)
        with torch.inference_mode(False):  # So that the same places can be used under autograd.
            return torch.tensor(rows), torch.tensor(columns)


def zero_weights(weights: Iterable[tuple[int, int, int]]) -> Intervention:
    """Compute as if single weights of the MLPs' output matrices were zero. The model's own are never changed.

    Its control is as many random entries of the same matrices.

    Args:
        weights: Each as (layer, row, column), as `super_weights` lists them. The row is the dimension that it writes,
            and the column the neuron that it reads.
    """
    entries = [as_list("weights", entry) for entry in as_list("weights", weights)]
    if not entries or any(len(entry) != 3 for entry in entries):
        raise InputError(f"weights= takes a list of one or more (layer, row, column), not {brief(weights)}.")
    as_indices("weights", [index for entry in entries for index in entry])
    return ZeroWeights(tuple((int(layer), int(row), int(column)) for layer, row, column in entries))
