"""Any dataset's scores under named conditions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Condition
from mechfourier.core.errors import InputError, warn
from mechfourier.core.stats import interval_columns, paired_rate_interval, rate_interval, ratio_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.data.tasks import Task
from mechfourier.engine.answers import ProblemSet, competence_notes, spelling_notes
from mechfourier.engine.batch import Batch, Name
from mechfourier.engine.dataset import Dataset, Observer
from mechfourier.engine.metering import Meter
from mechfourier.engine.samples import Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend
from mechfourier.models.record import edits_under

INTACT = "intact"
"""The name of the empty condition: the model as it stands."""
_TOTALS = ("loss", "count", "hits", "trials")


@dataclass(frozen=True)
class Scores:
    """One condition, row by row: the total `loss` over `count` units, and the `hits` out of `trials`.

    `scores[name]` gives any other measure, such as a problem's "predicted" number and "answer", or what was observed.

    Attributes:
        loss: Each row's total loss.
        count: How many tokens or labels that is a total over.
        hits: How many of its predictions are right.
        trials: How many predictions it has.
        others: The other measures, by name.
    """

    loss: Float[Tensor, " row"]
    count: Float[Tensor, " row"]
    hits: Float[Tensor, " row"]
    trials: Float[Tensor, " row"]
    others: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.others[name]

    @property
    def mean_loss(self) -> float:
        return float(self.loss.sum() / self.count.sum())

    @property
    def accuracy(self) -> float:
        return float(self.hits.sum() / self.trials.sum())

    def take(self, rows: Sequence[int]) -> "Scores":
        def some(values: Any) -> Any:
            return values[list(rows)] if isinstance(values, Tensor) else [values[row] for row in rows]

        others = {name: some(values) for name, values in self.others.items()}
        return Scores(some(self.loss), some(self.count), some(self.hits), some(self.trials), others)

    def columns(self) -> dict[str, float]:
        """`accuracy` and `loss`, each with its interval."""
        accuracy = interval_columns("accuracy", *rate_interval(self.hits, self.trials))
        return accuracy | ratio_columns("loss", self.loss, self.count)

    def damage_columns(self, intact: "Scores") -> dict[str, float]:
        """`damage`, the rise in loss, with its paired interval."""
        return ratio_columns("damage", self.loss - intact.loss, self.count)

    def change_columns(self, intact: "Scores") -> dict[str, float]:
        """`damage` and `accuracy_change`, with their paired intervals."""
        change = paired_rate_interval(self.hits - intact.hits, self.trials)
        return self.damage_columns(intact) | interval_columns("accuracy_change", *change)


def dataset_for(
    backend: Backend, data: Any, *, numbers: Numbers = None, decode: bool = False, **options: Any
) -> Dataset:
    """Whatever a user passed as data. The other options are those of `Samples`."""
    if not isinstance(data, Problems | Task):
        if numbers is not None or decode:
            warn("numbers= and decode= say how to read answers. The data is not problems, so they are not used.")
        return Samples(backend, data, **options)
    for name in ("max_tokens", "sample"):
        if options.get(name) is not None:
            warn(f"{name}= is for texts, images and audio, and is not used. To run fewer problems, slice them.")
    return ProblemSet(backend, data, numbers, decode=decode)  # type: ignore[arg-type]


def score(
    dataset: Dataset,
    conditions: Mapping[Name, Condition],
    description: str,
    observe: Observer | None = None,
    metered: Collection[Name] = (),
) -> dict[Name, Scores]:
    """Score every row under each condition. The result has the conditions' own order.

    Those that are `metered` also get the measure "squares".
    """
    _check_positions(dataset, conditions.values())

    def work(batch: Batch) -> Tally:
        tally, meters = Tally(), {name: Meter(conditions[name]) for name in metered}
        run = {**conditions, **{name: meter.condition for name, meter in meters.items()}}
        for name, measures in dataset.score(batch, run, observe):
            if name in meters:
                tally.rows[name, "squares"] = meters[name].squares(len(batch.rows))
            for key, values in measures.items():
                if isinstance(values, Tensor):
                    tally.rows[name, key] = values
                else:
                    tally.items[name, key] = values
        return tally

    total = dataset.total(work, description, conditions=conditions.values())
    measures: dict[Name, dict[str, Any]] = {name: {} for name in conditions}
    for (name, key), values in (total.rows | total.items).items():
        measures[name][key] = values
    if isinstance(dataset, ProblemSet) and dataset.has_numbers:
        answers = {"answer": torch.tensor(dataset.targets, dtype=torch.float64)}
        measures = {name: own | answers for name, own in measures.items()}
    return {name: Scores(**{key: own.pop(key) for key in _TOTALS}, others=own) for name, own in measures.items()}


def _check_positions(dataset: Dataset, conditions: Iterable[Condition]) -> None:
    """Refuse the default position, which suits a prompt, where it would pass for an intervention that does no harm."""
    if not isinstance(dataset, Samples):
        return
    positions = {edit.positions for edit in edits_under(dataset.backend, conditions)}
    if dataset.objective == "next-token" and positions & {"last", (-1,)}:
        raise InputError(
            "A text's last token predicts nothing that is scored, so an intervention there has no effect. "
            "Give it positions='all'."
        )
    if "last" in positions and dataset.is_bidirectional:
        raise InputError(
            "In an encoder, positions='last' is only the closing token, or the last patch or frame. "
            "Give the intervention positions='all', or positions=-1 if you mean that one."
        )


def notes_on(dataset: Dataset, intact: Scores, *, competence: bool = True) -> list[str]:
    """The dataset's own notes, and any warning that the intact model's answers call for."""
    if not isinstance(dataset, ProblemSet):
        return list(dataset.notes)
    unable = competence_notes(dataset.backend, intact.hits) if competence else []
    return dataset.notes + unable + spelling_notes(intact["respelled"])
