"""The one runner: any kind of data, batch by batch, on one process or many."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

from torch import Tensor

from mechfourier.core.edit import Condition, Positions
from mechfourier.core.errors import InputError, warn
from mechfourier.core.memory import is_out_of_memory
from mechfourier.core.options import progress
from mechfourier.data.spelling import Spelling
from mechfourier.engine.batch import Batch, Name
from mechfourier.engine.check import Check, ShortcutError
from mechfourier.engine.processes import failing_together, from_every_process, is_shared, my_batches, require_same_work
from mechfourier.engine.reuse import forget
from mechfourier.engine.shortcuts import PLAIN, Plan, plan_for
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend
from mechfourier.models.editing import check_examples
from mechfourier.models.record import edits_under, evaluating, model_facts

OwnBatch = TypeVar("OwnBatch", bound=Batch)
Measures = dict[str, Tensor | list[Any]]
"""Named values, each with one row for each row of a batch."""
Observer = Callable[[Any, Tensor], Measures]
"""Makes further measures from a batch and its logits. Of a problem it is shown those for the first answer token."""


class Dataset(ABC, Generic[OwnBatch]):
    """Data as one model takes it.

    Attributes:
        size: How many examples the user gave.
        origin: For each row, which of those it comes from. A long text makes several rows, and some make none.
        objective: What its loss measures.
        usual_positions: Where activations are read unless others are named.
        notes: Warnings for the result.
    """

    usual_positions: Positions
    objective: str
    _columns: tuple[str, ...] = ("origin",)

    def __init__(self, backend: Backend, size: int, origin: Iterable[int]) -> None:
        self.backend, self.size, self.origin = backend, size, list(origin)
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self.origin)

    def take(self, rows: Sequence[int]) -> Self:
        """Some of the rows. They still belong to the same examples."""
        part = copy.copy(self)
        for name in self._columns:
            if values := getattr(self, name):
                setattr(part, name, [values[row] for row in rows])
        return part

    def facts(self) -> dict[str, Any]:
        """For a result's provenance."""
        return {**model_facts(self.backend), "examples": self.size}

    @abstractmethod
    def batch(self, rows: list[int], plan: Plan = ..., positions: Positions | None = ...) -> OwnBatch: ...

    @abstractmethod
    def batches(self, plan: Plan) -> list[list[int]]:
        """The rows of each batch."""

    @abstractmethod
    def fingerprint(self) -> Any:
        """Enough to tell other data from this."""

    @abstractmethod
    def token_rows(self) -> Sequence[Sequence[int]] | None:
        """Each row's token ids, if it is text."""

    def score(
        self, batch: OwnBatch, conditions: Mapping[Name, Condition], observe: Observer | None = None
    ) -> Iterator[tuple[Name, Measures]]:
        """For each condition and row: its total `loss` over `count` units, and its `hits` out of `trials`."""
        raise NotImplementedError

    def prompt_lengths(self) -> Sequence[int]:
        """Each row's length, if rows may share their prefixes."""
        return ()

    def check_numbers(self, spelling: Spelling | None) -> None:
        """Refuse the number space of a filter, if it cannot be that of this data."""

    def total(
        self,
        work: Callable[[OwnBatch], Tally],
        description: str,
        *,
        conditions: Iterable[Condition] = ((),),
        positions: Positions | None = None,
    ) -> Tally:
        """Total `work` over the batches, with every shortcut that is exact.

        Args:
            work: Runs a batch and tallies it. It must have no side effects, since it may be run again.
            description: For the progress bar.
            conditions: Those that `work` will run, which decide the shortcuts.
            positions: Where it will read activations.
        """
        backend, conditions, positions = self.backend, list(conditions), positions or self.usual_positions
        labels = [[change.label for change in condition] for condition in conditions]
        require_same_work(backend, lambda: [self.fingerprint(), labels, positions])
        with evaluating(backend):
            with failing_together(backend):
                self._check_examples(conditions)
                plan = plan_for(backend, conditions, positions, self.prompt_lengths())
                batches = self.batches(plan)
            batches = my_batches(backend, batches)
            with failing_together(backend):
                total = self._work_through(batches, plan, positions, work, description)
        if not is_shared():
            return total
        merged, mine = Tally(), [row for rows in batches for row in rows]
        for part, rows in from_every_process(backend, (total.of_rows(mine), mine)):
            merged.add(part, rows, len(self))
        return merged

    def _check_examples(self, conditions: Sequence[Condition]) -> None:
        for edit in edits_under(self.backend, conditions):
            check_examples(edit, self.size)
            self.check_numbers(edit.numbers)
            if edit.examples is not None and len(set(self.origin)) < len(self):
                raise InputError(f"{edit.label} goes example by example, but some texts are split. Raise max_tokens=.")

    def _work_through(
        self,
        batches: list[list[int]],
        plan: Plan,
        positions: Positions,
        work: Callable[[OwnBatch], Tally],
        description: str,
    ) -> Tally:
        """When memory runs out, stop stacking conditions; after that, halve this batch and those that follow."""
        total, most, check = Tally(), len(self), Check(self.backend)
        with progress(None, description, total=sum(map(len, batches))) as bar:
            for waiting in batches:
                while rows := waiting[:most]:
                    batch = self.batch(rows, plan, positions)
                    batch.check = check
                    try:
                        part = work(batch)
                    except ShortcutError:
                        warn(
                            "The shortcuts changed the output, so the inputs are run plainly, which is slower. The "
                            "usual cause is an intervention whose function is random, or mixes the vectors of a "
                            "batch. Its result then depends on how the batches fall."
                        )
                        plan = PLAIN
                        most = min(most, min(map(len, self.batches(plan)[:-1]), default=most))
                    except (RuntimeError, MemoryError) as error:
                        if not is_out_of_memory(error) or (len(rows) == 1 and not plan.stacks):
                            raise
                        forget()
                        most = most if plan.stacks else len(rows) // 2
                        plan = replace(plan, stacks=False)
                    else:
                        total.add(part, rows, len(self))
                        bar.update(len(rows))
                        waiting = waiting[len(rows) :]
        return total
