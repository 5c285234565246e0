"""What a model predicts once it has lost its outliers: how frequent the tokens are, and their parts of speech."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.data.counts import Counts
from mechfourier.engine.dataset import Measures, Observer
from mechfourier.engine.logits import top_tokens
from mechfourier.engine.losses import per_sample, units
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.scoring import INTACT, Scores
from mechfourier.evaluation.evidence import Evidence, weigh
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.causes.tagging import Tagger, spacy_tagger, tag_observer
from mechfourier.outliers.dimensions.trials import RANDOM, Name, Removals, scores_by_row
from mechfourier.outliers.dimensions.zeroing import checked_dims, removal_points
from mechfourier.outliers.findings import P_VALUES, p_columns, removal_verdicts
from mechfourier.outliers.states import FEWEST_TOKENS, check_enough_tokens, count_predictions, sampled
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws

_NO_COUNT = -1


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionFrequency(Result):
    """For what is `removed`: the `share` of predictions whose corpus count has each `log10_count`, rounded down.

    Attributes:
        means: The predictions' mean log10 count, its `shift` from the intact model's, their `coverage`, and the
            p-values of a shift toward frequent tokens.
        draws: The `shift` under every draw of each control, after the real one on the same examples.
    """

    title = "Frequency of the predicted tokens"
    glossary: ClassVar = {
        **P_VALUES,
        "log10_count": ("number", "The mean log10 of the predicted tokens' counts in the corpus."),
        "shift": ("change", "Its change from the intact model. Above 0, predictions become more frequent tokens."),
        "coverage": ("share", "The share of predictions that have a count."),
    }

    means: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        intact, changed = self.means.iloc[0], self.means.iloc[1:]
        shifts = ", ".join(_shift_in_words(row) for row in changed.itertuples())
        names = [f"a rise without {removed}" for removed in changed["removed"].replace("together", "them all")]
        opening = f"The predictions' mean log10 count is {intact.log10_count:.2f}. Removal shifts it: {shifts}."
        return " ".join([opening, *removal_verdicts(names, changed, self.draws)])

    def overview(self) -> pd.DataFrame:
        return self.means

    def figure(self) -> Figure:
        labels = {"log10_count": "log10 of the token's corpus count", "share": "share of predictions"}
        return charts.chart(
            "bar", self.table, "log10_count", "share", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        if self.draws.empty:
            return [self.figure()]
        real = self.means[~self.means["removed"].isin(["none", RANDOM])]
        label, title = "shift in the mean log10 count", "The shift in frequency, beside its controls"
        return [self.figure(), beside_draws(real, self.draws, "removed", "shift", label=label, title=title)]


def _shift_in_words(row: Any) -> str:
    if pd.isna(row.shift):
        return f"{row.removed} leaves no prediction that has a count"
    if pd.isna(row.shift_low):
        return f"{row.removed} {row.shift:+.2f}"
    return f"{row.removed} {row.shift:+.2f} ({row.shift_low:+.2f} to {row.shift_high:+.2f})"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionTags(Result):
    """For what is `removed`: the `share` of predictions with each `tag`, and its `shift` from the intact model's.

    Attributes:
        p_values: For each removal, how often each control makes any tag gain as much as the removal's best one does.
        draws: That largest `shift` under every draw of each control, after the real one on the same examples.
    """

    title = "Parts of speech of the predicted tokens"
    glossary: ClassVar = {
        **P_VALUES,
        "tag": ("label", "The part of speech that gains most."),
        "share": ("share", "The share of predictions with this tag."),
        "shift": ("share", "The change in that share from the intact model, in percentage points."),
    }

    p_values: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best = self.overview()
        gains = [f"{row.tag} {row.shift:+.1%} without {row.removed}" for row in best.itertuples() if row.shift > 0]
        if not gains:
            return "No removal makes any part of speech more common."
        names = [f"the gain without {removed}" for removed in best["removed"].replace("together", "them all")]
        return " ".join([f"Largest gains: {', '.join(gains)}.", *removal_verdicts(names, best, self.draws)])

    def overview(self) -> pd.DataFrame:
        """For each removal, the tag that gains most."""
        changed = self.table[self.table["removed"] != "none"]
        best = changed.loc[changed.groupby("removed", sort=False)["shift"].idxmax()]
        return best if self.draws.empty else best.merge(self.p_values, on="removed")

    def figure(self) -> Figure:
        changed, labels = self.table[self.table["removed"] != "none"], {"shift": "change in the share of predictions"}
        return charts.chart(
            "bar", changed, "tag", "shift", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        if self.draws.empty:
            return [self.figure()]
        real = self.overview().query(f"removed != '{RANDOM}'")
        label, title = "largest gain of any part of speech", "The largest gain, beside its controls"
        gains = beside_draws(real, self.draws, "removed", "shift", label=label, title=title, percent=True)
        return [self.figure(), gains]


def prediction_frequency(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    controls: int = DRAWS,
    test_each: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PredictionFrequency:
    """The corpus frequency of what is predicted, with and without the dimensions.

    Tokens with no count fall in the bin -1, and are left out of the means.

    Args:
        model: A masked or causal language model in TransformerLens, with unfolded weights.
        texts: The texts in which tokens are predicted.
        dims: The dimensions to remove from every layer, as `zero_dims` does.
        counts: How often each token occurs in a corpus, from `mf.count_tokens` or `mf.read_counts`.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length.
        test_each: Whether each dimension alone gets controls too, or only all of them together.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    count_of = count_table(backend_of(model), counts)
    removals, samples = _prepare(model, texts, dims, Draws(controls, seed), sample, max_tokens)

    def observe(batch: SampleBatch, logits: Tensor) -> Measures:
        output, owners = units(logits, batch)
        count, owners = count_of[top_tokens(output).cpu()], owners.cpu()
        known = count > 0
        logs = torch.where(known, count.log10(), 0)
        bins = torch.where(known, logs.floor(), _NO_COUNT).int()
        return {
            "logs": per_sample(logs, owners, batch),
            "known": per_sample(known.double(), owners, batch),
            "categories": [Counter(bins[owners == row].tolist()) for row in range(len(batch.rows))],
        }

    evidence = _weigh(samples, removals, test_each, observe, _shift_of_mean)
    intact = evidence.intact
    notes = coverage_notes(float(intact["known"].sum() / intact.count.sum()))
    means = []
    for name, draws in _rows(evidence).items():
        logs, known = (torch.stack([draw[key] for draw in draws]).mean(0) for key in ("logs", "known"))
        row = {"removed": name.removed, "log10_count": float(logs.sum() / known.sum())}
        row |= _shift_columns(logs, known, intact) | {"coverage": float(known.sum() / intact.count.sum())}
        means.append(row | p_columns(evidence.p_values(name)))
    return PredictionFrequency(
        table=_shares(evidence, "log10_count"),
        means=pd.DataFrame(means),
        draws=_draws(evidence),
        provenance=provenance(**samples.facts(), dims=removals.dims, controls=controls, max_tokens=max_tokens),
        notes=notes + evidence.notes(),
    )


def prediction_tags(
    model: Any,
    texts: Any,
    dims: Indices,
    *,
    tagger: Tagger | None = None,
    controls: int = DRAWS,
    test_each: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PredictionTags:
    """The parts of speech of what is predicted, tagged inside its own text, with and without the dimensions.

    A decoder predicts every token, so only every seventh of its predictions is put into the text.

    Args:
        model: A masked or causal language model in TransformerLens, with unfolded weights.
        texts: The texts in which tokens are predicted.
        dims: The dimensions to remove from every layer, as `zero_dims` does.
        tagger: A function from a text to its words, each as `(first character, one past the last, tag)`. By default,
            `spacy_tagger()`.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length.
        test_each: Whether each dimension alone gets controls too, or only all of them together.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    removals, samples = _prepare(model, texts, dims, Draws(controls, seed), sample, max_tokens)
    evidence = _weigh(samples, removals, test_each, tag_observer(tagger or spacy_tagger()), _largest_gain)
    p_values = [{"removed": name.removed} | p_columns(evidence.p_values(name)) for name in scores_by_row(evidence)]
    return PredictionTags(
        table=_shares(evidence, "tag"),
        p_values=pd.DataFrame(p_values),
        draws=_draws(evidence),
        provenance=provenance(**samples.facts(), dims=removals.dims, controls=controls, max_tokens=max_tokens),
        notes=evidence.notes(),
    )


def _prepare(
    model: Any, texts: Any, dims: Indices, draws: Draws, sample: int | None, max_tokens: int | None
) -> tuple[Removals, Samples]:
    backend = backend_of(model)
    backend.require_head("Predicting tokens", "masked", "causal")
    removals = Removals(backend, checked_dims(backend, dims), removal_points(backend), draws)
    samples = sampled(backend, texts, sample, max_tokens, draws.seed)
    check_enough_tokens(samples, count_predictions(samples, FEWEST_TOKENS), "a share of predictions", "predictions")
    return removals, samples


def _weigh(
    samples: Samples, removals: Removals, test_each: bool, observe: Observer, effect: Callable[[Scores, Scores], float]
) -> Evidence:
    """The evidence, with conditions ranked by `effect` of their scores and the intact model's."""
    evidence = weigh(samples, removals.usual_rows(test_each=test_each), "Predictions", observe=observe)
    intact = evidence.on_subset(INTACT)
    return replace(evidence, effect=lambda _name, scores, _rows: effect(scores, intact))


def _rows(evidence: Evidence) -> dict[Name, list[Scores]]:
    return {Name("none"): [evidence.intact]} | scores_by_row(evidence)


def _draws(evidence: Evidence) -> pd.DataFrame:
    return evidence.draws_table(lambda name: {"removed": name.removed}).rename(columns={"effect": "shift"})


def _shift_columns(logs: Tensor, known: Tensor, intact: Scores) -> dict[str, float]:
    """The difference of two means over different numbers of predictions, with its paired interval."""
    mean, intact_mean = logs.sum() / known.sum(), intact["logs"].sum() / intact["known"].sum()
    # Each piece's part in the error of each mean. They sum to zero, so the mean of `changes` is the difference itself.
    error = (logs - mean * known) / known.mean()
    intact_error = (intact["logs"] - intact_mean * intact["known"]) / intact["known"].mean()
    return ratio_columns("shift", mean - intact_mean + error - intact_error)


def _shift_of_mean(scores: Scores, intact: Scores) -> float:
    return _shift_columns(scores["logs"], scores["known"], intact)["shift"]


def _largest_gain(scores: Scores, intact: Scores) -> float:
    after, before = sum(scores["categories"], Counter[str]()), sum(intact["categories"], Counter[str]())
    return max(after[tag] - before[tag] for tag in after) / after.total()


def _shares(evidence: Evidence, column: str) -> pd.DataFrame:
    """Each category's share and its shift from the intact model, with intervals over the pieces."""
    by_row = _rows(evidence)
    tallies = [tally for draws in by_row.values() for draw in draws for tally in draw["categories"]]
    categories = sorted(set().union(*tallies))
    intact, rows = _counted([evidence.intact], categories), []
    for name, draws in by_row.items():
        counts = _counted(draws, categories)
        for index, category in enumerate(categories):
            share = ratio_columns("share", counts[:, index], counts.sum(1))
            shift = ratio_columns("shift", counts[:, index] - intact[:, index], counts.sum(1))
            rows.append({"removed": name.removed, column: category} | share | shift)
    return pd.DataFrame(rows)


def _counted(draws: Sequence[Scores], categories: Sequence[Hashable]) -> Tensor:
    """[piece, category]: how many predictions fall in each, as a mean over the draws."""
    counts = [[[tally[category] for category in categories] for tally in draw["categories"]] for draw in draws]
    return torch.tensor(counts, dtype=torch.float64).mean(0)
