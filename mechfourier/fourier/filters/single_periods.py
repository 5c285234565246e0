"""What a model still knows with only one period left."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Condition, Edit, Indices
from mechfourier.core.errors import InputError
from mechfourier.core.projection import LowRankMap
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.scoring import INTACT, score
from mechfourier.engine.states import mean_states
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.filters import maps
from mechfourier.fourier.filters.chance import against_shuffling, multiple_of, shuffled_errors
from mechfourier.fourier.filters.choice import MOST_FOLLOWED, notes_in, tracked_in
from mechfourier.fourier.readout.final import final_logits
from mechfourier.fourier.space import NumberSpace, Periods, wave_name
from mechfourier.fourier.transform import band_limited
from mechfourier.interventions.directions import Applied
from mechfourier.models.backends import backend_of
from mechfourier.models.record import suspended
from mechfourier.plots import charts

_FINAL_LOGITS, _EVERY_MODULE = "final logits", "every module"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SinglePassAnalysis(Result):
    """For each `period`, kept `where`: `accuracy` modulo the `modulus` in which that wave repeats, against `chance`.

    `numbers` is the share of predictions that are numbers at all. `median_error` and `error_spread` (a standard
    deviation) are of those that are, and mean something only for the longest period. `p_value` tests the
    accuracy against what the same predictions score when they are `shuffled` among the problems.

    Attributes:
        errors: Each prediction's error with only the longest of the periods kept.
    """

    title = "One period at a time"
    glossary: ClassVar = {
        "where": ("label", "Where every other period was removed."),
        "accuracy": ("share", "The share of predictions with the right remainder."),
        "chance": ("share", "What a random number would score."),
        "shuffled": ("share", "What the same predictions score when they are shuffled among the problems."),
        "numbers": ("share", "The share of predictions that are numbers at all."),
        "median_error": ("number", "The median error of those. It means something only for the longest period."),
        "shuffled_median_error": ("number", "That median with the predictions shuffled among the problems."),
        "error_spread": ("number", "The standard deviation of their errors."),
    }

    errors: pd.DataFrame

    def summary(self) -> str:
        sentences = []
        for where in (_FINAL_LOGITS, _EVERY_MODULE):
            rows = self.table[self.table["where"] == where].sort_values("period")
            names = [
                f"{row.accuracy:.0%} modulo {row.modulus} from {wave_name(self.provenance, row.period)}"
                for row in rows.itertuples()
            ]
            if names and "p_value" in rows:
                findings = dict(zip(names, rows["p_value"], strict=True))
                sentences += [f"One wave alone, in {where}.", verdict(findings, beats="shuffled predictions")]
            elif names:
                sentences.append(f"Kept alone in {where}: {', '.join(names[:6])}.")
        longest = self.table[self.table["where"] == _FINAL_LOGITS].nlargest(1, "period").iloc[0]
        if longest.get("shuffled_median_error", 0) > longest.median_error:
            sentences.append(
                f"In the final logits the longest misses by a median of {longest.median_error:g}, against "
                f"{longest.shuffled_median_error:g} shuffled."
            )
        return " ".join(sentences)

    def figure(self) -> Figure:
        wave = "frequency" if "frequency" in self.table else "period"
        chance = self.table.drop_duplicates(wave)[[wave, "chance"]].rename(columns={"chance": "accuracy"})
        table = pd.concat([self.table, chance.assign(where="random guess")])
        labels, title = {"accuracy": "accuracy modulo the wave's repeat", wave: f"{wave} kept"}, f"One {wave} at a time"
        table[wave] = table[wave].map("{:g}".format)
        return charts.chart("bar", table, wave, "accuracy", color="where", labels=labels, percent=True, title=title)

    def figures(self) -> list[Figure]:
        return [self.figure(), self.error_figure()]

    def error_figure(self, *, where: str = _FINAL_LOGITS) -> Figure:
        """The spread of the errors with only the longest period kept.

        Args:
            where: Where the other periods were removed: a value of the table's column `where`, such as "final logits"
                or "every module".
        """
        title = f"Errors with only {wave_name(self.provenance, self.table['period'].max())} kept in {where}"
        errors = self.errors[self.errors["where"] == where]
        return charts.error_histogram(errors, title=title, tens="frequency" not in self.table)


def single_pass_analysis(
    model: Any,
    problems: Problems,
    *,
    periods: Periods | None = None,
    components: Indices | None = None,
    keep_mean: Problems | None = None,
    numbers: Numbers = None,
) -> SinglePassAnalysis:
    """Keep one period at a time: in every module as the paper does, around each module's mean, and in the logits.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        periods: The periods to keep, one at a time. By default 2, 5, 10 (those that fall on bins) and the longest.
            Round a circle of residues, they are the waves that track the answer on the problems that give the means.
        components: Waves to keep by index, which for a modular model is their frequency.
        keep_mean: Other problems, for the modules' means. By default every fourth problem is set aside for that.
        numbers: The number space, as in `fourier_lens`.
    """
    backend = backend_of(model)
    space, notes = NumberSpace(backend, numbers, problems=problems), []
    scored = ProblemSet(backend, problems, space.spelling)
    if keep_mean is not None:
        averaged = ProblemSet(backend, keep_mean, space.spelling)
    elif len(scored) < 2:
        raise InputError("One problem is too few to set some aside for the mean. Give more, or keep_mean=.")
    else:
        rows = range(len(scored))
        averaged, scored = scored.take(rows[::4]), scored.take([row for row in rows if row % 4])
    components = (
        _usual(space, averaged) if periods is None and components is None else space.choose(periods, components)
    )
    try:
        filters = {kept: maps.removal(space, maps.other_than(space.components, [kept]), []) for kept in components}
    except InputError as refusal:
        filters = {}
        notes.append(f"Only the final logits are filtered. {refusal}")
    scores = score(scored, {INTACT: (), **_in_every_module(filters, averaged)}, "Single periods")
    intact, logits = scores.pop(INTACT), final_logits(space, scored)
    predictions: dict[Any, Tensor] = {name: own["predicted"] for name, own in scores.items()}
    for kept in components:
        predictions[kept, _FINAL_LOGITS] = band_limited(logits, [kept]).argmax(1).double() + space.start
    targets, table, errors = torch.tensor(scored.targets), [], []
    for (kept, where), predicted in sorted(predictions.items(), key=lambda item: -item[0][0]):
        modulus = space.cycle // math.gcd(space.cycle, kept)
        error, labels = space.shortest(predicted - targets), {"period": space.cycle / kept, "where": where}
        table.append(space.frequency_column(kept) | labels | _modulo(modulus, predicted, targets, error))
        if kept == min(components):
            errors.append(pd.DataFrame({"where": where, "error": error.numpy()}))
    facts = scored.facts() | space.facts() | {"examples": len(scored), "keep_mean": len(averaged)}
    return SinglePassAnalysis(
        table=pd.DataFrame(table),
        errors=pd.concat(errors, ignore_index=True),
        provenance=provenance(**facts),
        notes=notes + notes_in(space, scored, intact),
    )


def _usual(space: NumberSpace, problems: ProblemSet) -> list[int]:
    if not space.spelling.ids:
        return space.choose([period for period in (2, 5, 10, space.cycle) if space.cycle % period == 0])
    if not (tracked := tracked_in(space, problems)):
        raise InputError("No wave in the logits tracks the answer, so there is no frequency to keep. Give components=.")
    return tracked[:MOST_FOLLOWED]


def _in_every_module(filters: dict[int, LowRankMap], averaged: ProblemSet) -> dict[Any, Condition]:
    if not filters:
        return {}
    points, conditions = averaged.backend.points(averaged.backend.writers()), dict[Any, Condition]()
    with suspended(averaged.backend):
        means = mean_states(averaged, points)
    for kept, linear in filters.items():
        conditions[kept, _EVERY_MODULE] = [Edit(points, Applied(linear), "last")]
        conditions[kept, f"{_EVERY_MODULE}, mean kept"] = [Edit(points, Applied(linear, means), "last")]
    return conditions


def _modulo(modulus: int, predicted: Tensor, targets: Tensor, error: Tensor) -> dict[str, float]:
    holds = multiple_of(modulus)
    numeric = pd.Series(error.numpy()).dropna()
    return {
        "modulus": modulus,
        **rate_columns("accuracy", holds(error)),
        "chance": 1 / modulus,
        "numbers": len(numeric) / len(error),
        "median_error": numeric.abs().median(),
        "error_spread": numeric.std(),
        "shuffled_median_error": float(shuffled_errors(predicted, targets).abs().nanmedian()),
        **against_shuffling(predicted, targets, holds),
    }
