"""Many conditions in one pass: a copy of the batch for each, which joins at the first layer that it changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Condition, Edit, Point, Rewiring, edits_in
from mechfourier.models.backends import Backend
from mechfourier.models.backends.torch_internals import around_call
from mechfourier.models.editing import apply_edit
from mechfourier.models.hooks import tapped
from mechfourier.models.layout import Pass
from mechfourier.models.record import active_edits

Recording = dict[int, Any]
"""What each block returned on one batch, with no condition applied."""


@dataclass(frozen=True)
class Entry:
    """Where a condition joins a pass.

    Attributes:
        layer: The first block that has to run for it.
        on_input: Points whose activation is that block's input. Their edits are made to the recorded one.
    """

    layer: int = 0
    on_input: tuple[Point, ...] = ()


def entry_of(backend: Backend, condition: Condition, points_read: Sequence[Point]) -> Entry:
    """The latest place at which a condition can join, if `points_read` are to be seen for it."""
    edited = [point for edit in edits_in(condition) for point in edit.points]
    rewired = [change.first_layer for change in condition if isinstance(change, Rewiring)]
    must_run = min([backend.n_layers, *rewired, *map(backend.depth, points_read)])
    first = min([must_run, *map(backend.depth, edited)])
    if first < 0:
        return Entry()
    outputs: tuple[Point, ...] = (Point("resid", first),)
    # A post-norm block's last norm is its output too, unless an active edit comes between the two.
    if backend.post_norm and not any(outputs[0] in edit.points for edit in active_edits(backend)):
        outputs = (Point("ln2", first), *outputs)
    if first < must_run and all(point in outputs for point in edited if backend.depth(point) == first):
        return Entry(first + 1, outputs)
    return Entry(first)


@contextmanager
def recording(backend: Backend, outputs: Recording) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, block in enumerate(backend.blocks):
            stack.enter_context(tapped(backend, block, partial(outputs.__setitem__, layer)))
        yield


class Stack:
    """Conditions that share one pass. They are given in order of entry, so the copies that run come first.

    Args:
        inputs: One copy of the batch.
        recorded: Needed by any condition that enters after the first layer.
    """

    def __init__(
        self,
        backend: Backend,
        inputs: Pass,
        conditions: Sequence[Condition],
        entries: Sequence[Entry],
        recorded: Recording,
    ) -> None:
        self._backend, self._inputs, self._recorded = backend, inputs, recorded
        self._conditions, self._entries = conditions, entries
        self._rows = len(inputs.main)
        self._edits: list[dict[Point, list[Edit]]] = [{} for _ in conditions]
        for by_point, condition in zip(self._edits, conditions, strict=True):
            for edit in edits_in(condition):
                for point in edit.points:
                    by_point.setdefault(point, []).append(edit)

    def changes(self) -> Condition:
        """The conditions as one, for the repeated batch."""
        if len(self._conditions) == 1:
            return self._conditions[0]
        points = tuple(dict.fromkeys(point for by_point in self._edits for point in by_point))
        return [Edit(points, self._edit_copies, "all", "stacked conditions")]

    @contextmanager
    def joining(self) -> Iterator[None]:
        """Run each block on only the copies that have entered."""
        with ExitStack() as stack:
            if self._entries[-1].layer > 0:
                for layer, block in enumerate(self._backend.blocks):
                    stack.enter_context(around_call(block, partial(self._call_block, layer)))
            yield

    def _edit_copies(self, x: Tensor, point: Point) -> Tensor:
        return torch.cat([self._edited(copy, part, point) for copy, part in enumerate(x.split(self._rows))])

    def _edited(self, copy: int, x: Tensor, point: Point) -> Tensor:
        for edit in self._edits[copy].get(point, ()):
            x = apply_edit(edit, point, self._inputs.layout_for, x)
        return x

    def _call_block(self, layer: int, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Every block's output holds the copies that enter the next block, and the last one's holds them all."""
        running = sum(entry.layer <= layer for entry in self._entries) * self._rows
        if running:
            whole = len(self._entries) * self._rows
            output = call(*_first_rows(args, running, whole), **_first_rows(kwargs, running, whole))
        else:
            output = self._recorded[layer]
        entering = [self._input_of(copy) for copy, entry in enumerate(self._entries) if entry.layer == layer + 1]
        if not entering:
            return output
        hidden = torch.cat([_hidden(output), *entering] if running else entering)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    def _input_of(self, copy: int) -> Tensor:
        entry = self._entries[copy]
        x = _hidden(self._recorded[entry.layer - 1])
        for point in entry.on_input:
            x = self._edited(copy, x.clone(), point)  # The recording must survive a function that works in place.
        return x


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _first_rows(value: Any, rows: int, whole: int) -> Any:
    """A block's arguments with each batch of `whole` rows, such as a mask, cut to its first `rows`."""
    if isinstance(value, Tensor):
        return value[:rows] if value.ndim > 1 and len(value) == whole else value
    if type(value) is tuple:
        return tuple(_first_rows(item, rows, whole) for item in value)
    if type(value) is dict:
        return {name: _first_rows(item, rows, whole) for name, item in value.items()}
    return value
