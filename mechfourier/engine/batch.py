"""Some examples, ready to be run under any number of conditions."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mechfourier.core.edit import Change, Condition, Point, Positions, Rewiring, edits_in
from mechfourier.core.options import current_options
from mechfourier.engine.check import Check, ShortcutError
from mechfourier.engine.pushes import Moves, following, noting_moves
from mechfourier.engine.reuse import keep, recalled
from mechfourier.engine.shortcuts import Plan, token_budget
from mechfourier.engine.stacking import Entry, Recording, Stack, entry_of, recording
from mechfourier.models.backends import Backend
from mechfourier.models.forward import LazyLogits, NotFiniteError, forward, forward_lazily, read
from mechfourier.models.layout import Known, Layout, Pass
from mechfourier.models.precision import widened
from mechfourier.models.record import edits_under

Name = TypeVar("Name", bound=Hashable)
_CHECKED_ROWS = 64
_FEWEST_LAZY_ROWS = 64


@dataclass(frozen=True)
class Reading:
    """What one condition gave, in at least fp32, on the model's device.

    Attributes:
        output: The logits, which may be computed only as they are sliced. Take them in parts to keep memory flat.
        states: The activations, with one row for each position that was read, example after example.
        layout: Where the vectors of the pass stood, if any were read.
    """

    output: Tensor | LazyLogits
    states: dict[Point, Tensor]
    layout: Layout | None = None

    @cached_property
    def logits(self) -> Tensor:
        """The output, with one row for each scored position if it has positions. Empty if it was not asked for."""
        return self.output[:]


@dataclass
class Track:
    """One way of laying a batch out, and what the blocks gave on it with no condition applied.

    Attributes:
        tokens: How many positions one copy of it takes.
        packing: How its rows share their prefixes, or nothing if each is whole.
        key: What later runs can find it under, if they can.
    """

    inputs: Pass
    tokens: int
    packing: str = ""
    key: Hashable = None
    recorded: Recording = field(default_factory=dict)


@dataclass(frozen=True)
class _Wanted:
    points: Sequence[Point]
    logits: bool | Tensor


class _Shortcuts(NamedTuple):
    """How a condition was run: how its pass was packed, and whether it followed another copy or joined late."""

    packing: str
    stacked: bool = False
    late: bool = False


class Batch(ABC):
    """Some of a dataset's examples. It may be run any number of times.

    Attributes:
        rows: Which of the dataset's rows these are.
        positions: Where activations are read.
        check: Holds its shortcuts against the plain path. The runner sets it.
        known: What its layouts are told about its rows.
        intact: While it is being scored, what an observer was shown with no condition applied.
        units: Which rows of that an observer is being shown.
    """

    units = slice(None)

    def __init__(self, dataset: Any, rows: list[int], plan: Plan, positions: Positions) -> None:
        self.dataset, self.rows, self.plan, self.positions = dataset, rows, plan, positions
        self.backend: Backend = dataset.backend
        self.check: Check | None = None
        self.intact: Tensor | LazyLogits | None = None
        self.known = Known(lambda position: [dataset.indices_of(position, row) for row in rows])

    @property
    def key(self) -> Hashable:
        """The same for two batches that hold the same, or None if nothing of this one is to be reused."""
        return None

    @abstractmethod
    def last_row(self) -> "Batch":
        """Its last row alone, on the plain path."""

    @abstractmethod
    def track(self, condition: Condition) -> Track:
        """The layout that a condition runs on. Conditions that get the same one can share a pass."""

    def pair(self, conditions: Iterable[Condition]) -> None:
        """Read what these conditions, and the active edits, take from their sources. Each source is run once."""
        edits = edits_under(self.backend, conditions)
        for source in dict.fromkeys(edit.source for edit in edits if edit.source is not None):
            source.pair(self, edits)

    def run(self, condition: Condition = (), *, points: Sequence[Point] = (), logits: bool | Tensor = True) -> Reading:
        """Run one condition, and read `points`.

        `logits` may be a mask over the scored positions, since the unembedding is costly.
        """
        return dict(self.run_each({None: condition}, points=points, logits=logits))[None]

    def run_each(
        self, conditions: Mapping[Name, Condition], *, points: Sequence[Point] = (), logits: bool | Tensor = True
    ) -> Iterator[tuple[Name, Reading]]:
        """Each condition's reading as it becomes ready: the empty conditions first, and the rest in no fixed order."""
        self.pair(conditions.values())
        by_track: dict[int, tuple[Track, dict[Name, Condition]]] = {}
        for name in sorted(conditions, key=lambda name: bool(conditions[name])):
            track = self.track(conditions[name])
            by_track.setdefault(id(track), (track, {}))[1][name] = conditions[name]
        for track, own in by_track.values():
            yield from self._run_track(track, own, _Wanted(points, logits))

    def _run_track(
        self, track: Track, conditions: dict[Name, Condition], wanted: _Wanted
    ) -> Iterator[tuple[Name, Reading]]:
        intact = [name for name, condition in conditions.items() if not condition]
        changed = {name: condition for name, condition in conditions.items() if condition}
        track.recorded = track.recorded or recalled(self.backend, track.key) or {}
        entries = self._entries(track, changed, wanted, recording_is_free=bool(intact))
        if intact or any(entry.layer > len(track.recorded) for entry in entries.values()):
            reading = self._run_intact(track, wanted)
            yield from ((name, reading) for name in intact)
        follow = following(partial(self.moves_under, track))
        for names in self._groups(track, changed, entries):
            stacked = {name: follow(changed[name]) for name in names}
            readings = self._run_stack(track, stacked, [entries[name] for name in names], wanted)
            for copy, (name, reading) in enumerate(zip(names, readings, strict=True)):
                if copy > 0 or len(names) == 1:  # Later copies have more ways to go wrong.
                    shortcuts = _Shortcuts(track.packing, stacked=copy > 0, late=entries[name].layer > 0)
                    self._hold_to_plain(shortcuts, changed[name], wanted, reading)
            yield from zip(names, readings, strict=True)

    def _run_intact(self, track: Track, wanted: _Wanted) -> Reading:
        """It is recorded for the conditions that join late, and it joins late itself once that is done."""
        backend, entry = self.backend, Entry()
        if self.plan.resumes and len(track.recorded) == backend.n_layers:
            (reading,) = self._run_stack(track, {None: ()}, [entry := entry_of(backend, (), wanted.points)], wanted)
        else:
            with recording(backend, track.recorded) if self.plan.resumes else nullcontext():
                (reading,) = self._run_stack(track, {None: ()}, [entry], wanted, narrows=not self.plan.resumes)
            keep(backend, track.key, track.recorded, len(track.recorded) * backend.d_model * track.tokens)
        self._hold_to_plain(_Shortcuts(track.packing, late=entry.layer > 0), (), wanted, reading)
        return reading

    def moves_under(self, track: Track, real: tuple[Change, ...]) -> Moves:
        """What a condition adds at each point that it edits. Its run ends at the last of those."""
        key = track.key and (track.key, real)
        if (moves := recalled(self.backend, key)) is None:
            noting, moves = noting_moves(real)
            points = list({point for edit in edits_in(real) for point in edit.points})
            self._run_stack(track, {None: noting}, [Entry()], _Wanted(points, False), narrows=False)
            keep(self.backend, key, moves, sum(x.numel() for x in moves.values()))
        return moves

    def _hold_to_plain(self, shortcuts: _Shortcuts, condition: Condition, wanted: _Wanted, reading: Reading) -> None:
        if self.check is None or not any(shortcuts) or not self.check.is_due(shortcuts, condition):
            return
        deepest = sorted(wanted.points, key=self.backend.depth)[-1:]
        if not deepest and wanted.logits is not True:
            return

        def compared(own: Reading) -> Tensor:
            return own.states[deepest[0]] if deepest else own.output[-_CHECKED_ROWS:]

        def run_plainly(changes: Condition) -> Tensor:
            try:
                return compared(self.last_row().run(changes, points=deepest, logits=not deepest))
            except NotFiniteError:
                raise ShortcutError from None

        self.check.compare(shortcuts, condition, compared(reading), run_plainly)

    def _entries(
        self, track: Track, conditions: dict[Name, Condition], wanted: _Wanted, *, recording_is_free: bool
    ) -> dict[Name, Entry]:
        """Where each condition joins. To join late it needs a recorded pass, which must spare more than it costs."""
        if self.plan.resumes:
            latest = {name: entry_of(self.backend, condition, wanted.points) for name, condition in conditions.items()}
            spared = sum(entry.layer for entry in latest.values())
            if recording_is_free or track.recorded or spared >= self.backend.n_layers:
                return latest
        return dict.fromkeys(conditions, Entry())

    def _groups(self, track: Track, conditions: dict[Name, Condition], entries: dict[Name, Entry]) -> list[list[Name]]:
        """The conditions that share each pass, in order of entry: as many as fill the token budget."""
        most = max(1, token_budget(self.backend) // track.tokens) if self.plan.stacks else 1
        if (batch_size := current_options().batch_size) is not None:
            most = min(most, max(1, batch_size // len(self.rows)))
        alone = [name for name in conditions if any(isinstance(change, Rewiring) for change in conditions[name])]
        names = sorted((name for name in conditions if name not in alone), key=lambda name: entries[name].layer)
        return [names[start : start + most] for start in range(0, len(names), most)] + [[name] for name in alone]

    def _run_stack(
        self,
        track: Track,
        conditions: Mapping[Any, Condition],
        entries: list[Entry],
        wanted: _Wanted,
        *,
        narrows: bool = True,
    ) -> list[Reading]:
        backend, one, copies = self.backend, track.inputs, len(conditions)
        stack = Stack(backend, one, list(conditions.values()), entries, track.recorded)
        states: dict[Point, Tensor] = {}
        layout: Layout | None = None
        places = torch.empty(0)

        def hold(point: Point, x: Tensor) -> None:
            nonlocal layout, places
            if layout is None:
                layout = one.layout_for(x)
                places = layout.select(self.positions).repeat(copies, 1).flatten().nonzero()[:, 0].to(x.device)
            states[point] = widened(x.flatten(0, 1).index_select(0, places.to(x.device)))

        if isinstance(wanted.logits, Tensor) and one.scored is not None:
            one = replace(one, scored=one.scored.masked_scatter(one.scored, wanted.logits))
        readers = {point: partial(hold, point) for point in wanted.points}
        options: dict[str, Any] = {"edits": stack.changes()}
        if narrows:  # What is kept of a pass may later be wanted at other positions.
            options["needed"] = self._needed(one, conditions.values(), wanted)
        outputs: Sequence[Tensor | LazyLogits] = [torch.empty(0)] * copies
        try:
            with stack.joining():
                if wanted.logits is False:
                    read(backend, one.repeated(copies), readers, **options)
                else:
                    outputs = _outputs(backend, one, copies, readers=readers, **options)
        except NotFiniteError as error:
            culprits = list(conditions) if error.row is None else [list(conditions)[error.row // len(one.main)]]
            if culprits == [None]:
                raise
            raise NotFiniteError(f"Under the condition {' or '.join(map(repr, culprits[:3]))}, {error}") from None
        parts = {point: _split(x, copies) for point, x in states.items()}
        return [
            Reading(own, {point: x[copy] for point, x in parts.items()}, layout) for copy, own in enumerate(outputs)
        ]

    def _needed(self, one: Pass, conditions: Iterable[Condition], wanted: _Wanted) -> Tensor | None:
        """The positions at which the last block's output is scored, read or singled out, if those are few."""
        if not one.shortcuts or one.layout is None or one.scored is None:
            return None
        backend = self.backend
        places = {self.positions} if wanted.points else set()
        for edit in edits_under(backend, conditions):
            if not edit.everywhere and any(
                p.site != "head" and backend.depth(p) >= backend.n_layers - 1 for p in edit.points
            ):
                places.add(edit.positions)
        needed = one.scored & (wanted.logits is not False)
        for positions in places:
            needed = needed | one.layout.select(positions)
        return needed if 0 < 2 * needed.sum() <= needed.numel() else None


def _outputs(backend: Backend, one: Pass, copies: int, **options: Any) -> Sequence[Tensor | LazyLogits]:
    """Each copy's output. Copies of few rows are unembedded together, or each would read the whole matrix again."""
    has_many_rows = one.scored is not None and one.scored.sum() >= _FEWEST_LAZY_ROWS
    output = (forward_lazily if has_many_rows else forward)(backend, one.repeated(copies), **options)
    if isinstance(output, Tensor):
        return _split(widened(output), copies)
    return [replace(output, states=part) for part in _split(output.states, copies)]


def _split(x: Tensor, copies: int) -> list[Tensor]:
    return list(x.unflatten(0, (copies, len(x) // copies)))
