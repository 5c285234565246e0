"""How frequent the tokens are that a model predicts once it has lost its outliers."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices
from mechfourier.core.result import Result
from mechfourier.core.verdicts import listed
from mechfourier.data import Counts
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.causes.predictions import TESTS, shifts_beside_draws, weigh_predictions
from mechfourier.outliers.causes.refitting import refits
from mechfourier.outliers.dimensions.trials import removal_verdicts, spoken
from mechfourier.plots import charts
from mechfourier.study import INTACT, Scores, Study

_NO_COUNT = -1


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionFrequency(Result):
    """For what is `removed`: the `share` of predictions whose corpus count has each `log10_count`, rounded down.

    Attributes:
        means: The predictions' mean log10 count, its `shift` from the intact model's, their `coverage`, and the
            verdict on a shift toward frequent tokens.
        draws: The `shift` under every draw of each control, after the real one on the same examples.
        refit: The `temperature` and the `frequency_bias` that fit some texts best, and on the other texts the loss that
            they `gain`. `undone` is the share of the `damage` that they win back, beyond their gain on the intact
            model. It is empty where the damage is not clearly above zero.
    """

    title = "Frequency of the predicted tokens"
    glossary: ClassVar = {
        "log10_count": ("number", "The mean log10 of the predicted tokens' counts in the corpus."),
        "shift": ("change", "Its change from the intact model. Above 0, predictions become more frequent tokens."),
        "coverage": ("share", "The share of predictions that have a count."),
    }

    means: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    refit: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        intact, changed = self.means.iloc[0], self.means.iloc[1:]
        shifts = listed(_shift_in_words(row) for row in changed.itertuples())
        return (
            f"The predictions' mean log10 count is {intact.log10_count:.2f}. It shifts by {shifts}. "
            f"{removal_verdicts(changed)}{'' if self.refit.empty else _refit_in_words(self.refit)}"
        )

    def overview(self) -> pd.DataFrame:
        return self.means

    def figure(self) -> Figure:
        labels = {"log10_count": "log10 of the token's corpus count", "share": "share of predictions"}
        return charts.chart(
            "bar", self.table, "log10_count", "share", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        label, title = "shift in the mean log10 count", "The shift in frequency, beside its controls"
        return [self.figure(), *shifts_beside_draws(self.means, self.draws, label=label, title=title)]


def _shift_in_words(row: Any) -> str:
    if pd.isna(row.shift):
        return f"an unknown amount without {spoken(row.removed)}, since no prediction then has a count"
    interval = "" if pd.isna(row.shift_low) else f" ({row.shift_low:+.2f} to {row.shift_high:+.2f})"
    return f"{row.shift:+.2f}{interval} without {spoken(row.removed)}"


def _refit_in_words(refit: pd.DataFrame) -> str:
    shares = [
        f"{row.undone:z.0%} ({row.undone_low:z.0%} to {row.undone_high:z.0%}) without {spoken(row.removed)}"
        for row in refit.dropna(subset="undone").itertuples()
    ]
    refitting = f"A new temperature and a frequency bias gain {refit['gain'][0]:z.2f} nats on the intact model"
    return f" {refitting}. Beyond that, the damage that they undo is {listed(shares)}." if shares else ""


def prediction_frequency(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    controls: int | None = None,
    test_each: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PredictionFrequency:
    """The corpus frequency of what is predicted, with and without the dimensions.

    Tokens with no count fall in the bin -1, and are left out of the means. The result also says how much of the damage
    is undone by refitting only a temperature and a bias along log frequency, on other texts than those it scores.

    Args:
        model: A masked or causal language model in TransformerLens, with unfolded weights.
        texts: The texts in which tokens are predicted.
        dims: The dimensions to remove from every layer, as `zero_dims` does.
        counts: How often each token occurs in a corpus, from `mf.count_tokens` or `mf.read_counts`.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length.
            By default they come in rounds, until the verdict can be given.
        test_each: Whether each dimension alone gets controls too, or only all of them together.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    study = Study(model, texts, sample=sample, max_tokens=max_tokens, seed=seed)
    count_of = count_table(study.parts, counts)

    def measure(scores: Scores, _intact: Scores) -> dict[str, Any]:
        is_scored = scores["tokens"] > 0
        count = count_of[scores["tokens"].long() - 1] * is_scored
        logs, known = count.log10().where(count > 0, 0), (count > 0).sum(1)
        levels = logs.floor().where(count > 0, _NO_COUNT).int()
        bins = [Counter(own[kept].tolist()) for own, kept in zip(levels, is_scored, strict=True)]
        # Each piece's part in the error of the mean. They sum to zero, so the totals have that mean and its interval.
        mean = logs.sum() / known.sum()
        errors = (logs.sum(1) - mean * known) * scores.count.sum() / known.sum()
        return {"statistic": mean * scores.count + errors, "known": known, "categories": bins}

    scores, means, fields = weigh_predictions(study, dims, measure, "log10_count", controls, test_each)
    coverage = [float(own["known"].sum() / own.count.sum()) for own in scores.values()]
    notes = coverage_notes(coverage[0])
    means = means.assign(log10_count=means["statistic"], coverage=coverage)
    means = means[["removed", "log10_count", "shift", "shift_low", "shift_high", "coverage", *TESTS]]
    refit, unfitted = refits(study, fields["provenance"]["dims"], count_of, scores[INTACT].count)
    return PredictionFrequency(means=means, refit=refit, **fields | {"notes": notes + fields["notes"] + unfitted})
