"""Which of the user's data a study holds, and that data as the engine takes it."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from mechfourier.core.edit import Condition, as_list, edits_in
from mechfourier.core.errors import InputError, check_count
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import dataset_for
from mechfourier.models.backends import Backend
from mechfourier.models.record import circle_for, settled, writing_numbers


@dataclass(frozen=True, eq=False)
class Rows:
    """The first fields are the arguments of `Study`.

    Attributes:
        chosen: Which rows of the whole are held. None is all.
        is_scored: False cuts texts only to be read.
        datasets: The whole data in each form that was asked for. All its parts share these.
    """

    backend: Backend
    data: Any
    numbers: Numbers
    sample: int | None
    max_tokens: int | None
    seed: int
    chosen: list[int] | None = None
    is_scored: bool = True
    datasets: dict[Hashable, Dataset] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_tokens is not None and (modality := self.backend.modality) != "text":
            raise InputError(f"max_tokens= is for text, but {self.backend.name} takes {modality}. Leave it out.")

    @property
    def is_part(self) -> bool:
        return self.chosen is not None or self.sample is not None

    def places(self) -> list[int]:
        return list(range(len(self.dataset())) if self.chosen is None else self.chosen)

    def take(self, rows: Iterable[int]) -> "Rows":
        own, wanted = self.places(), as_list("rows", rows)
        if not wanted or len(set(wanted)) < len(wanted) or not all(0 <= row < len(own) for row in wanted):
            raise InputError(f"rows= must list some of the rows 0 to {len(own) - 1}, each at most once.")
        return replace(self, chosen=[own[row] for row in wanted])

    def other(self, data: Any) -> "Rows":
        """Other data, spelled and cut as this is, without the rows that are in both."""
        numbers = self.problems().spelling if isinstance(self.data, Problems) else None
        others = replace(self, data=data, numbers=numbers, chosen=None, datasets={})
        ours, theirs = set(map(tuple, self.dataset().token_rows() or ())), others.dataset().token_rows() or ()
        fresh = [row for row, tokens in enumerate(theirs) if tuple(tokens) not in ours]
        if theirs and not fresh:
            raise InputError("Every row of validation= is in the test data too. Give other data, or leave it out.")
        return others if len(fresh) == len(theirs) else others.take(fresh)

    def unscored(self, opening: int | None) -> "Rows":
        if self.chosen is not None and (self.is_scored or opening is not None):
            raise InputError("Without scores texts are cut differently, so call this before you take rows or split.")
        if opening is None:
            return replace(self, is_scored=False)
        check_count("opening", opening, 4)
        uncut = self._context() if self.backend.modality == "text" else None
        part = replace(self, max_tokens=uncut, is_scored=False, datasets={})
        part.samples().cut_to_openings(opening)
        return part

    def asked_numbers(self) -> Numbers:
        return circle_for(self.backend, self.data, self.numbers)

    def in_their_numbers(self) -> AbstractContextManager[None]:
        """Give the rows' number space to whatever is bound meanwhile and names none of its own."""
        asked = self.asked_numbers() if self.data is None or isinstance(self.data, Problems) else None
        return writing_numbers(self.backend, None if asked is None else settled(self.backend, asked))

    def dataset(
        self, conditions: Iterable[Condition] = (), *, scored: bool = True, whole: bool = False, **how: bool
    ) -> Dataset:
        """The rows, spelled as these conditions need. Unless `scored`, texts are unmasked; if `whole`, also uncut."""
        if self.data is None:
            raise InputError("This study has no data. Give problems, texts, images or audio as its second argument.")
        if scored and not self.is_scored and (conditions or how):
            raise InputError("This study is unscored, and only for reading. Score the study that it came from.")
        scored = scored and self.is_scored
        options: dict[str, Any] = {"sample": self.sample, "max_tokens": self.max_tokens, "seed": self.seed}
        options |= {name: True for name, value in how.items() if value}
        if isinstance(self.data, Problems):
            edits = tuple(edit for condition in conditions for edit in edits_in(condition))
            options["numbers"] = settled(self.backend, self.asked_numbers(), edits)
            options.pop("against_bare", None)
        elif not self.is_scored or (not scored and self.chosen is None):
            options |= {"scored": False, "max_tokens": self.max_tokens or (self._context() if whole else None)}
        if (key := tuple(options.items())) not in self.datasets:
            options.setdefault("numbers", self.numbers)
            self.datasets[key] = dataset_for(self.backend, self.data, **options)
        if self.chosen is None:
            return self.datasets[key]
        part = self.datasets[key].take(self.chosen)
        if isinstance(part, Samples):
            part.scored = scored
        return part

    def samples(self) -> Samples:
        if not isinstance(dataset := self.dataset(), Samples):
            raise InputError("This needs texts, images or audio, and the data is problems.")
        return dataset

    def problems(self) -> ProblemSet:
        if not isinstance(dataset := self.dataset(), ProblemSet):
            raise InputError("This needs problems with answers, such as mf.addition().test, and the data is not.")
        return dataset

    def facts(self, dataset: Dataset) -> dict[str, Any]:
        counted = {} if self.chosen is None else {"examples": len(set(dataset.origin))}
        return dataset.facts() | counted | {"seed": self.seed}

    def _context(self) -> int:
        return max(self.backend.context, 4)
