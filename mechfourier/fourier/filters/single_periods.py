"""What a model still knows with only one period left."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import rate_columns
from mechfourier.core.verdicts import FOUND, listed
from mechfourier.data import Problems
from mechfourier.fourier.filters.bands import single_pass
from mechfourier.fourier.filters.chance import against_shuffling, multiple_of, shuffled_errors, with_verdicts
from mechfourier.fourier.filters.choice import MOST_FOLLOWED, tracked_in
from mechfourier.fourier.readout.final import final_logits
from mechfourier.fourier.space import NumberSpace, Periods, wave_name
from mechfourier.fourier.transform import band_limited
from mechfourier.plots import charts
from mechfourier.plots.spectra import axis_name
from mechfourier.study import Numbers, Study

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
        sentences: list[str] = []
        for where, rows in self.table[self.table["where"].isin([_FINAL_LOGITS, _EVERY_MODULE])].groupby("where"):
            found = [
                f"{wave_name(self.provenance, row.period)} gets {row.accuracy:.0%} right modulo {row.modulus}"
                for row in rows[rows["verdict"] == FOUND].sort_values("period").itertuples()
            ]
            outcome = f"{listed(found)}, which beats" if found else "no wave is shown to beat"
            sentences.insert(0, f"Kept alone in {where.replace('final', 'the final')}, {outcome} shuffled predictions.")
        longest = self.table[self.table["where"] == _FINAL_LOGITS].nlargest(1, "period").iloc[0]
        if longest.shuffled_median_error > longest.median_error:
            sentences.append(
                f"In the final logits the longest misses by a median of {longest.median_error:g}, against "
                f"{longest.shuffled_median_error:g} shuffled."
            )
        return " ".join(sentences)

    def figure(self) -> Figure:
        wave = axis_name(self.table)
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
    seed: int = 0,
) -> SinglePassAnalysis:
    """Keep one period at a time: in every module as the paper does, around each module's mean, and in the logits.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        periods: The periods to keep, one at a time. By default 2, 5, 10 (those that fall on bins) and the longest.
            Round a circle of residues, they are the waves that track the answer on the problems that give the means.
        components: Waves to keep by index, which for a modular model is their frequency.
        keep_mean: Other problems, for the modules' means. By default a part of `problems` is set aside for that.
        numbers: The number space, as in `fourier_lens`.
        seed: Fixes which problems are set aside.
    """
    study = Study(model, problems, numbers, seed=seed)
    space, notes = NumberSpace(study), []
    averaged, study = study.split() if keep_mean is None else (Study(model, keep_mean, space.spelling), study)
    components = (
        _usual(averaged, space) if periods is None and components is None else space.choose(periods, components)
    )
    with study.bare():
        means = {_EVERY_MODULE: None, f"{_EVERY_MODULE}, mean kept": averaged.mean(sites=study.parts.writers())}
    try:
        conditions = {
            (kept, where): study.bind(single_pass(component=kept, keep_mean=mean))
            for kept in components
            for where, mean in means.items()
        }
    except InputError as refusal:
        conditions = {}
        notes.append(f"Only the final logits are filtered. {refusal}")
    evidence, logits = study.weigh(conditions, controls=0, label="Single periods"), final_logits(study, space)
    predictions = {name: evidence.scores[name]["predicted"] for name in conditions}
    for kept in components:
        predictions[kept, _FINAL_LOGITS] = band_limited(logits, [kept]).argmax(1).double() + space.start
    targets, table, errors = torch.tensor(study.answers), [], []
    for (kept, where), predicted in sorted(predictions.items(), key=lambda item: -item[0][0]):
        modulus, error = space.cycle // math.gcd(space.cycle, kept), space.shortest(predicted - targets)
        table.append(space.wave_columns(kept) | {"where": where} | _modulo(modulus, predicted, targets, error))
        if kept == min(components):
            errors.append(pd.DataFrame({"where": where, "error": error.numpy()}))
    return SinglePassAnalysis(
        table=with_verdicts(table),
        errors=pd.concat(errors, ignore_index=True),
        provenance=study.provenance(**space.facts(), keep_mean=len(averaged)),
        notes=notes + space.notes + evidence.notes,
    )


def _usual(study: Study, space: NumberSpace) -> list[int]:
    if space.spelling.ids:
        return tracked_in(study, space)[:MOST_FOLLOWED]
    return space.choose([period for period in (2, 5, 10, space.cycle) if space.cycle % period == 0])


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
