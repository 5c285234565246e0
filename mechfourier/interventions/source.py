"""The data that a patch takes its states from, run just as the data that it is patched into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from mechfourier.core.edit import Edit, Owners, Point, Positions, listed_positions
from mechfourier.core.errors import InputError
from mechfourier.core.options import options
from mechfourier.data.problems import Problems
from mechfourier.data.sources import as_data
from mechfourier.data.spelling import Spelling
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.check import Check
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.engine.reuse import MOST_VALUES, keep, recalled
from mechfourier.engine.sample_batch import SampleBatch
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import INTACT, score
from mechfourier.engine.shortcuts import PLAIN, plan_for
from mechfourier.engine.states import Activations, read_activations, readable
from mechfourier.models.backends import Backend
from mechfourier.models.layout import Layout
from mechfourier.models.record import suspended


@dataclass(frozen=True, eq=False)
class _States:
    """A source's vectors, and whose they are.

    Attributes:
        rows: For each vector, the row of the batch or the example that it belongs to.
    """

    vectors: Mapping[Point, Tensor]
    rows: Int[Tensor, " vector"]
    owners: Owners
    _found: WeakKeyDictionary[Owners, dict[Any, Any]] = field(default_factory=WeakKeyDictionary)

    @property
    def size(self) -> int:
        return sum(x.numel() for x in self.vectors.values())

    def for_target(self, point: Point, rows: Tensor, owners: Owners, positions: Positions) -> tuple[Tensor, Tensor]:
        """The vector for each of a target's, and whether there is one: a token that is generated later has none."""
        vectors, found = self.vectors[point], self._found.setdefault(owners, {})
        if vectors.device not in found:
            self._check_counts(rows, owners, positions)
            with torch.inference_mode(False):
                sizes = [
                    int(torch.cat(pair).max()) + 1 for pair in ((self.rows, rows), (self.owners.slots, owners.slots))
                ]
                table = torch.full(sizes, -1).index_put((self.rows, self.owners.slots), torch.arange(len(self.rows)))
                index = table[rows, owners.slots].to(vectors.device)
                found[vectors.device] = index.clamp(min=0), index >= 0
        index, is_there = found[vectors.device]
        return vectors[index], is_there

    def _check_counts(self, rows: Tensor, owners: Owners, positions: Positions) -> None:
        if not owners.in_prompt.any():
            return
        listed = listed_positions(positions)
        size = int(torch.cat([self.rows, rows]).max()) + 1
        ours = _token_counts(rows, owners, size, len(listed))
        theirs = _token_counts(self.rows, self.owners, size, len(listed))
        for row, number in ((ours > 0) & (ours != theirs)).nonzero()[:1].tolist():
            example = int(owners.examples[rows == row][0])
            counts = f"{ours[row, number]} and its source {theirs[row, number]}"
            if positions == "all":
                remedy = "Give rows of equal length, or name the positions."
                raise InputError(f"A patch pairs tokens one by one, but row {example} has {counts}. {remedy}")
            raise InputError(
                f"A patch pairs tokens one by one, but at the position {listed[number]!r} row {example} has {counts}. "
                "Choose a source that is written in as many tokens, and positions that do not overlap. A result of "
                "mf.activations holds only an operand's last token, so give the problems themselves."
            )


def _token_counts(rows: Tensor, owners: Owners, size: int, positions: int) -> Int[Tensor, "row position"]:
    cells = (rows * positions + owners.slots % positions)[owners.in_prompt]
    return cells.bincount(minlength=size * positions).reshape(size, positions)


class Source:
    """A patch's source, bound to a model.

    Beside each batch it is spelled, cut and masked as that batch is, and followed by the same tokens. So a patch from
    the data itself changes nothing, and a patch of the whole last state writes what the source would.
    """

    def __init__(self, backend: Backend, given: Any, positions: Positions, numbers: Spelling | None) -> None:
        self._backend, self._given, self._positions, self._numbers = backend, given, positions, numbers
        self._key = tuple(map(id, given)) if isinstance(given, list) else id(given), positions
        self._kept = _given_states(given, positions) if isinstance(given, Activations) else None
        self._gaps: tuple[Tensor, Tensor] | None = None  # Each one's last token, and its size.
        self._kept_tokens: Sequence[Sequence[int]] | None = None
        self._beside: WeakKeyDictionary[Dataset, Dataset] = WeakKeyDictionary()

    def __len__(self) -> int:
        return self._given._examples if isinstance(self._given, Activations) else len(self._data)

    def has(self, point: Point) -> bool:
        return not isinstance(self._given, Activations) or point in self._given

    def vectors(self, point: Point, owners: Owners) -> tuple[Tensor, Tensor]:
        """The source's vector for each that an edit is given, and whether it has one."""
        if (paired := owners.paired.get(self._key)) is not None and point in paired.vectors:
            return paired.for_target(point, owners.rows, owners, self._positions)
        if self._kept is None:
            raise InputError("Some of the source's texts are blank, or longer than the model's context. Shorten them.")
        return self._kept.for_target(point, owners.examples, owners, self._positions)

    def keep(self, edit: Edit) -> None:
        if self._kept is not None:
            return
        with suspended(self._backend), options(distribute=False):
            dataset = readable(self._backend, self._data, numbers=self._numbers)
            if dataset.origin != list(range(dataset.size)):
                return
            if isinstance(dataset, ProblemSet):
                dataset = self._with_what_it_writes(dataset)
            self._kept = _given_states(read_activations(dataset, edit.points, self._positions), self._positions)
        self._kept_tokens = dataset.rows if isinstance(dataset, Prompts) else dataset.token_rows()

    def aligned(self, layout: Layout) -> Layout:
        """A call's prompts may go on with the space before their answers, as those of `Problems.encode` do."""
        ends = layout.known.last_tokens
        if ends is None or self._gaps is None or len(ends) != len(self):
            return layout
        last_tokens, sizes = self._gaps
        return layout.once(
            self, lambda: replace(layout, length=layout.length - (sizes * (ends == last_tokens))[:, None])
        )

    def pair(self, batch: PromptBatch | SampleBatch, edits: Sequence[Edit]) -> None:
        if isinstance(self._given, Activations):
            self._check_given_suffices(batch)
            return
        paired = batch.known.paired
        alike = [edit for edit in edits if isinstance(edit.source, Source) and edit.source._key == self._key]
        points, have = {point for edit in alike for point in edit.points}, paired.get(self._key)
        if have is not None and points <= have.vectors.keys():
            return
        dataset, rows = self._counterpart(batch)
        if all(edit.source is self for edit in alike) and self._kept_serves(batch, dataset, rows, points):
            return
        with suspended(self._backend):
            plan = plan_for(self._backend, [()], self._positions, dataset.prompt_lengths())
            theirs = dataset.batch(rows, plan if batch.plan.trims else PLAIN, self._positions)
            theirs.check = Check(self._backend)
            if isinstance(theirs, PromptBatch):
                theirs = theirs.followed_by(batch.after if isinstance(batch, PromptBatch) else [()] * len(rows))
            paired[self._key] = self._read(theirs, points.union(have.vectors if have else ()))

    def _read(self, theirs: PromptBatch | SampleBatch, points: set[Point]) -> _States:
        """A source that is asked again for other layers is read in all of them, since a search will go on asking."""
        backend, key = self._backend, theirs.key and (theirs.key, self._key)
        if (earlier := recalled(backend, key)) is not None:
            if points <= (states := earlier[0]).vectors.keys():
                return states
            if 4 * backend.n_layers * states.size <= MOST_VALUES * len(states.vectors):
                sites = {point.site for point in (*points, *states.vectors)}
                points |= {point for point in backend.points(sites) if backend.hook_name(point)}
        reading = theirs.run(points=list(points), logits=False)
        assert reading.layout is not None
        owners = reading.layout.owners(self._positions)
        states = _States(reading.states, owners.rows, owners)
        keep(backend, key, (states, self._given), states.size)  # Holding the data keeps its id taken.
        return states

    @cached_property
    def _data(self) -> Any:
        return self._given if isinstance(self._given, Problems) else as_data(self._given, self._backend.modality)

    def _counterpart(self, batch: PromptBatch | SampleBatch) -> tuple[Dataset, list[int]]:
        """The source as a dataset, and its row for each of the batch's."""
        target = batch.dataset
        if isinstance(target, Samples) and not isinstance(self._data, Problems):
            return target.take(batch.rows).with_data(self._data), list(range(len(batch.rows)))
        if target not in self._beside:
            if isinstance(target, ProblemSet) and isinstance(self._data, Problems):
                dataset: Dataset = target.with_prompts_of(self._data)
            else:
                dataset = readable(self._backend, self._data, numbers=self._numbers)
            if dataset.origin != list(range(dataset.size)):
                raise InputError("Some of the source's texts are blank, or longer than the model's context.")
            tokens = dataset.token_rows() or []
            self._beside[target] = dataset if isinstance(dataset, Prompts) else Prompts(self._backend, tokens)
        return self._beside[target], [target.origin[row] for row in batch.rows]

    def _kept_serves(self, batch: Any, dataset: Dataset, rows: list[int], points: set[Point]) -> bool:
        """Whether the source was read already on the very inputs that this batch needs."""
        if self._kept is None or not points <= self._kept.vectors.keys():
            return False
        if any(batch.after) if isinstance(batch, PromptBatch) else batch.dataset.masks_tokens:
            return False
        kept, tokens = self._kept_tokens, dataset.token_rows()
        return kept is None or tokens is None or all(kept[dataset.origin[row]] == tokens[row] for row in rows)

    def _with_what_it_writes(self, problems: ProblemSet) -> Prompts:
        """A call of the user's does not say which tokens will follow, so the source goes on with its own."""
        if not problems.decodes:
            return problems
        gaps = [row[len(row) - gap :] for row, gap in zip(problems.rows, problems.gaps, strict=True)]
        self._gaps = torch.tensor([gap[-1] if gap else -1 for gap in gaps]), torch.tensor(problems.gaps)
        if {"last", "all"}.isdisjoint(listed_positions(self._positions)):
            return problems.as_written()
        pairs = zip(score(problems, {INTACT: ()}, "The source's answers")[INTACT]["written"], gaps, strict=True)
        return problems.as_written([ids[:-1] if ids[:-1][: len(gap)] == gap else gap for ids, gap in pairs])

    def _check_given_suffices(self, batch: PromptBatch | SampleBatch) -> None:
        if isinstance(batch, SampleBatch) and batch.dataset.is_split:
            raise InputError("The texts are split, and the activations are not. Give the source's texts themselves.")
        if isinstance(batch, PromptBatch) and any(batch.after) and "last" in listed_positions(self._positions):
            raise InputError(
                "These answers take several tokens, and the activations hold no state for those, so a patch at 'last' "
                "would carry part of an answer. Give the source's problems themselves, or patch at positions=-1."
            )


def _given_states(source: Activations, positions: Positions) -> _States:
    if source.provenance.get("skip_massive"):
        raise InputError("The source lacks its massive tokens, so its rows do not pair. Read it with them.")
    ours, theirs = listed_positions(positions), listed_positions(source.positions)
    if len(ours) != len(theirs) or (ours == ("all",)) != (theirs == ("all",)):
        raise InputError(f"The source was read at positions {source.positions}, which do not pair with {positions}.")
    if "piece" in source.index:
        raise InputError("Some of the source's texts were split. Give the texts themselves, not their activations.")
    return _States(source, source._owners.examples, source._owners)
