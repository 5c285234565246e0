"""`mf.zero_weights`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Change, Point, Rewiring, as_indices, as_list, check_below
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import abridged
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Backend
from mechfourier.models.backends.torch_internals import around_call
from mechfourier.models.hooks import tapped
from mechfourier.models.precision import widened
from mechfourier.models.record import record_of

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
        layers, record = backend.layers(self.layers), record_of(backend.model)
        removals = [_Removal(backend, layer, self.entries, lambda: rewiring in record.changes) for layer in layers]

        @contextmanager
        def applied() -> Iterator[None]:
            with ExitStack() as stack:
                for layer, removal in zip(layers, removals, strict=True):
                    for site, wrapper in (("neuron", removal.hold_back), ("mlp_proj", removal.add_others)):
                        point = backend.tap(Point(site, layer))
                        stack.enter_context(tapped(backend, point, lambda _: None))  # A pass skips an unhooked point.
                        stack.enter_context(around_call(point, wrapper))
                yield

        rewiring = Rewiring(applied, repr(self), min(layers))
        return rewiring

    def controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        layers = tuple(layer for layer, _, _ in self.entries)
        widths = [backend.units(Point("neuron", layer)) for layer in layers]

        def draw(generator: torch.Generator) -> Change:
            rows = torch.randint(backend.d_model, [len(layers)], generator=generator).tolist()
            columns = [int(torch.randint(width, [], generator=generator)) for width in widths]
            return zero_weights(zip(layers, rows, columns, strict=True)).bind(backend)

        return {"random entries": draws.each(("weights", layers), draw)}


class _Removal:
    """Keeps some neurons out of one MLP's product, and adds what they write through their other weights.

    To subtract a massive product afterwards would leave its rounding error behind. Hooks on the neurons act before
    this, and hooks on the output after.
    """

    def __init__(self, backend: Backend, layer: int, entries: Iterable[Entry], is_active: Callable[[], bool]) -> None:
        rows, columns = torch.tensor([(row, column) for own, row, column in entries if own == layer]).T
        matrix = backend.projection(Point("neuron", layer))
        check_below("rows", rows.tolist(), matrix.shape[1])
        check_below("columns", columns.tolist(), len(matrix))
        self._columns, places = columns.unique(return_inverse=True)
        self._others = widened(matrix[self._columns])
        self._others[places, rows] = 0
        self._is_active, self._held_back = is_active, list[Tensor]()

    def hold_back(self, call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        x = call(*args, **kwargs)
        columns = self._columns.to(x.device)
        self._held_back = [widened(x[..., columns])] if self._is_active() else []
        return x.index_fill(-1, columns, 0) if self._held_back else x

    def add_others(self, call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        x = args[0]
        if self._held_back:
            x = (x + self._held_back.pop() @ self._others.to(x.device)).to(x.dtype)
        return call(x, **kwargs)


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
