"""A batch that runs the sources of its patches beside itself."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from mechfourier.core.edit import Condition, Positions, edits_in
from mechfourier.engine.batch import Batch, Name, Reading
from mechfourier.engine.shortcuts import Plan
from mechfourier.models.forward import LazyLogits
from mechfourier.models.layout import Known
from mechfourier.models.record import active_edits


class PairedBatch(Batch):
    """Some rows of a dataset that has `indices_of`. However many conditions take from a source, it is run once.

    Attributes:
        known: What its layouts are told about its rows.
        intact: While it is being scored, what an observer was shown with no condition applied.
        units: Which rows of that an observer is being shown.
    """

    units = slice(None)

    def __init__(self, dataset: Any, rows: list[int], plan: Plan, positions: Positions) -> None:
        super().__init__(dataset.backend, rows, plan, positions)
        self.dataset = dataset
        self.intact: Tensor | LazyLogits | None = None
        self.known = Known(lambda position: [dataset.indices_of(position, row) for row in rows])

    def run_each(self, conditions: Mapping[Name, Condition], **wanted: Any) -> Iterator[tuple[Name, Reading]]:
        self.pair(conditions.values())
        return super().run_each(conditions, **wanted)

    def pair(self, conditions: Iterable[Condition]) -> None:
        """Read what these conditions, and the active edits, take from their sources."""
        changes = [*active_edits(self.backend), *(change for condition in conditions for change in condition)]
        patches = [edit for edit in edits_in(changes) if edit.source is not None]
        for source in dict.fromkeys(edit.source for edit in patches if edit.source is not None):
            source.pair(self, patches)
