"""What a model predicts once it has lost its outliers: how frequent the tokens are, and their parts of speech."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.core.verdicts import VERDICT_COLUMNS, listed
from mechfourier.data import Counts
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.causes.tagging import Tagger, spacy_tagger, tags_of
from mechfourier.outliers.causes.tracking import check_enough
from mechfourier.outliers.dimensions.trials import NONE, RANDOM, Removals, removal_verdicts, spoken
from mechfourier.outliers.dimensions.zeroing import checked_dims, removal_points
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import CONTROL_EXAMPLES, INTACT, Evidence, Scores, Study

_NO_COUNT = -1
_ONE_IN = 7
"""So few of a decoder's predictions are put into its text, which is as many as an encoder has masks."""
_LABELS = {"removed": NONE}
_TESTS = ["control", "draws", *VERDICT_COLUMNS]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionFrequency(Result):
    """For what is `removed`: the `share` of predictions whose corpus count has each `log10_count`, rounded down.

    Attributes:
        means: The predictions' mean log10 count, its `shift` from the intact model's, their `coverage`, and the
            verdict on a shift toward frequent tokens.
        draws: The `shift` under every draw of each control, after the real one on the same examples.
    """

    title = "Frequency of the predicted tokens"
    glossary: ClassVar = {
        "log10_count": ("number", "The mean log10 of the predicted tokens' counts in the corpus."),
        "shift": ("change", "Its change from the intact model. Above 0, predictions become more frequent tokens."),
        "coverage": ("share", "The share of predictions that have a count."),
    }

    means: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        intact, changed = self.means.iloc[0], self.means.iloc[1:]
        shifts = listed(_shift_in_words(row) for row in changed.itertuples())
        return (
            f"The predictions' mean log10 count is {intact.log10_count:.2f}. It shifts by {shifts}. "
            f"{removal_verdicts(changed)}"
        )

    def overview(self) -> pd.DataFrame:
        return self.means

    def figure(self) -> Figure:
        labels = {"log10_count": "log10 of the token's corpus count", "share": "share of predictions"}
        return charts.chart(
            "bar", self.table, "log10_count", "share", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        return _with_draws(self, "shift in the mean log10 count", "The shift in frequency, beside its controls")


def _shift_in_words(row: Any) -> str:
    if pd.isna(row.shift):
        return f"an unknown amount without {spoken(row.removed)}, since no prediction then has a count"
    interval = "" if pd.isna(row.shift_low) else f" ({row.shift_low:+.2f} to {row.shift_high:+.2f})"
    return f"{row.shift:+.2f}{interval} without {spoken(row.removed)}"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionTags(Result):
    """For what is `removed`: the `share` of predictions with each `tag`, and its `shift` from the intact model's.

    Attributes:
        p_values: For each removal, how often a control makes any tag gain as much as its best one, and the verdict.
        draws: That largest `shift` under every draw of each control, after the real one on the same examples.
    """

    title = "Parts of speech of the predicted tokens"
    glossary: ClassVar = {
        "tag": ("label", "The part of speech that gains most."),
        "share": ("share", "The share of predictions with this tag."),
        "shift": ("share", "The change in that share from the intact model, in percentage points."),
    }

    p_values: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best = self.overview()
        gains = [
            f"{row.tag} ({row.shift:+.1%}) without {spoken(row.removed)}" for row in best.itertuples() if row.shift > 0
        ]
        if not gains:
            return "No removal makes any part of speech more common."
        return f"The part of speech that gains most is {listed(gains)}. {removal_verdicts(best)}"

    def overview(self) -> pd.DataFrame:
        """For each removal, the tag that gains most."""
        changed = self.table[self.table["removed"] != NONE]
        best = changed.loc[changed.groupby("removed", sort=False)["shift"].idxmax()]
        return best.merge(self.p_values, on="removed")

    def figure(self) -> Figure:
        changed, labels = self.table[self.table["removed"] != NONE], {"shift": "change in the share of predictions"}
        return charts.chart(
            "bar", changed, "tag", "shift", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        return _with_draws(self, "largest gain of any part of speech", "The largest gain, beside its controls")


def _with_draws(result: PredictionFrequency | PredictionTags, label: str, title: str) -> list[Figure]:
    if result.draws.empty:
        return [result.figure()]
    real, percent = result.overview().query(f"removed not in {[NONE, RANDOM]}"), isinstance(result, PredictionTags)
    shifts = beside_draws(real, result.draws, "removed", "shift", label=label, title=title, percent=percent)
    return [result.figure(), shifts]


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

    Tokens with no count fall in the bin -1, and are left out of the means.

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

    evidence = _weigh(study, dims, measure, controls, test_each)
    coverage = [float(own["known"].sum() / own.count.sum()) for own in evidence.scores.values()]
    notes = coverage_notes(coverage[0])
    means = _as_shifts(evidence.table(_LABELS))
    means = means.assign(log10_count=means["statistic"], coverage=coverage)
    return PredictionFrequency(
        table=_shares(evidence, "log10_count"),
        means=means[["removed", "log10_count", "shift", "shift_low", "shift_high", "coverage", *_TESTS]],
        draws=_as_shifts(evidence.draws(_LABELS)),
        provenance=evidence.provenance,
        notes=notes + evidence.notes,
    )


def prediction_tags(
    model: Any,
    texts: Any,
    dims: Indices,
    *,
    tagger: Tagger | None = None,
    controls: int | None = None,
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
            By default they come in rounds, until the verdict can be given.
        test_each: Whether each dimension alone gets controls too, or only all of them together.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    if not callable(tagger := tagger or spacy_tagger()):
        raise InputError("tagger= takes a function from a text to its words, such as mf.outliers.spacy_tagger().")
    study = Study(model, texts, sample=sample, max_tokens=max_tokens, seed=seed)
    tags = cache(partial(tags_of, study.parts.tokenizer, tagger))  # Most draws leave a text's predictions as they were.
    step, ahead = (_ONE_IN, 1) if study.parts.head == "causal" else (1, 0)
    pieces = {len(own): list(map(tuple, own.token_ids)) for own in (study, study.at_most(CONTROL_EXAMPLES))}

    def tagged(scores: Scores) -> list[Counter[str]]:
        rows = scores["tokens"].long().tolist()
        filled = ([(place + ahead, token - 1) for place, token in enumerate(row) if token][::step] for row in rows)
        return [tags(ids, tuple(own)) for ids, own in zip(pieces[len(rows)], filled, strict=True)]

    def measure(scores: Scores, intact: Scores) -> dict[str, Any]:
        after, before = tagged(scores), tagged(intact)
        names = sorted(set().union(*after))
        gains = _counted(after, names) - _counted(before, names)
        best = gains[:, gains.sum(0).argmax()]
        return {"statistic": best * scores.count.sum() / sum(map(Counter.total, after)), "categories": after}

    evidence = _weigh(study, dims, measure, controls, test_each)
    return PredictionTags(
        table=_shares(evidence, "tag"),
        p_values=evidence.table(_LABELS)[1:][["removed", *_TESTS]].reset_index(drop=True),
        draws=_as_shifts(evidence.draws(_LABELS)),
        provenance=evidence.provenance,
        notes=evidence.notes,
    )


def _weigh(
    study: Study,
    dims: Indices,
    measure: Callable[[Scores, Scores], dict[str, Any]],
    controls: int | None,
    test_each: bool,
) -> Evidence:
    """The removals, judged by a rise in the "statistic" that `measure` gives.

    The scores hold the "tokens" that are predicted at each position of each piece, plus 1, and 0 where none is.
    """
    study.parts.require_head("Predicting tokens", "masked", "causal")
    if study.objective == "answer":
        raise InputError("The predictions are those of texts, and the data is problems. Give their prompts as texts.")
    removals = Removals(study, checked_dims(study.parts, dims), removal_points(study.parts))
    longest = max(map(len, study.token_ids))

    def predicted(logits: Tensor, _targets: Tensor, positions: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(positions, longest) * (1 + logits.argmax(1).cpu())[:, None]

    def derive(_name: Any, scores: Scores, intact: Scores) -> dict[str, Any]:
        check_enough(int(intact.count.sum()), "a share of predictions")
        return measure(scores, intact)

    aim: dict[str, Any] = {"derive": derive, "measure": "statistic", "direction": "rise", "label": "Predictions"}
    trials = removals.rows(controls, test_each=test_each)
    evidence = study.weigh(trials, observe={"tokens": predicted}, controls=controls, **aim)
    return replace(evidence, provenance=provenance(**evidence.provenance, dims=removals.dims))


def _as_shifts(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(columns=lambda name: name.replace("statistic_change", "shift"))


def _shares(evidence: Evidence, column: str) -> pd.DataFrame:
    """Each category's share and its shift from the intact model, with intervals over the pieces."""
    categories = sorted(set().union(*(piece for own in evidence.scores.values() for piece in own["categories"])))
    intact, rows = _counted(evidence.scores[INTACT]["categories"], categories), []
    for name, scores in evidence.scores.items():
        counts = _counted(scores["categories"], categories)
        for index, category in enumerate(categories):
            share = ratio_columns("share", counts[:, index], counts.sum(1))
            shift = ratio_columns("shift", counts[:, index] - intact[:, index], counts.sum(1))
            rows.append({"removed": NONE if name == INTACT else name, column: category} | share | shift)
    return pd.DataFrame(rows)


def _counted(pieces: list[Counter[Any]], categories: list[Any]) -> Tensor:
    """[piece, category]: how many predictions fall in each."""
    return torch.tensor([[piece[category] for category in categories] for piece in pieces], dtype=torch.float64)
