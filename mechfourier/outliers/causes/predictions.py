"""What a model predicts once it has lost its outliers: how frequent the tokens are, and their parts of speech."""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import MissingExtraError, import_extra
from mechfourier.core.options import progress
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.data.counts import Counts
from mechfourier.engine.legacy import sweep
from mechfourier.engine.samples import MASKED_SHARE, SampleBatch, Samples
from mechfourier.models.backends import backend_of
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.dimensions.zeroing import checked_dims, groups_of, random_dims, removal, removal_points
from mechfourier.plots import charts

Tagger = Callable[[str], Iterable[tuple[int, int, str]]]
"""From a text to its words, each as (first character, one past its last, tag)."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionFrequency(Result):
    """For what is `removed`: the `share` of predictions whose corpus count has each `log10_count`, rounded down.

    Attributes:
        means: The predictions' mean log10 count, its `shift` from the intact model's, and their `coverage`.
    """

    title = "Frequency of the predicted tokens"

    means: pd.DataFrame

    def summary(self) -> str:
        rows = self.means.iloc[1:].itertuples()
        shifts = ", ".join(
            f"{row.removed} {row.shift:+.2f} ({row.shift_low:+.2f} to {row.shift_high:+.2f})" for row in rows
        )
        intact = self.means["log10_count"].iloc[0]
        return f"The predictions' mean log10 count is {intact:.2f}. Removal shifts it: {shifts}."

    def overview(self) -> pd.DataFrame:
        return self.means

    def figure(self) -> Figure:
        labels = {"log10_count": "log10 of the token's corpus count", "share": "share of predictions"}
        return charts.chart(
            "bar", self.table, "log10_count", "share", color="removed", labels=labels, percent=True, title=self.title
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionTags(Result):
    """For what is `removed`: the `share` of predictions with each `tag`, and its `shift` from the intact model's."""

    title = "Parts of speech of the predicted tokens"

    def summary(self) -> str:
        return (
            "Largest gains: "
            + ", ".join(f"{row.tag} {row.shift:+.1%} without {row.removed}" for row in self.overview().itertuples())
            + "."
        )

    def overview(self) -> pd.DataFrame:
        """For each removal, the tag that gains most."""
        changed = self.table[self.table["removed"] != "none"]
        return changed.loc[changed.groupby("removed", sort=False)["shift"].idxmax()]

    def figure(self) -> Figure:
        changed, labels = self.table[self.table["removed"] != "none"], {"shift": "change in the share of predictions"}
        return charts.chart(
            "bar", changed, "tag", "shift", color="removed", labels=labels, percent=True, title=self.title
        )


def _predictions(model: Any, texts: Any, dims: Indices, **options: Any) -> tuple[Samples, dict[str, list[list[int]]]]:
    """For each removal, each piece's predicted tokens."""
    backend = backend_of(model)
    backend.require_head("Predicting tokens", "masked", "causal")
    dims, points, samples = checked_dims(backend, dims), removal_points(backend), Samples(backend, texts, **options)
    groups = groups_of(dims) | {"random": random_dims(backend, dims, len(dims), random.Random(samples.seed))}

    def observe(batch: SampleBatch, logits: Tensor) -> list[Any]:
        return [top.tolist() for top in logits.argmax(-1).split(batch.inputs.scored.sum(1).tolist())]  # type: ignore[union-attr]

    _, total = sweep(samples, [removal(backend, group, points) for group in groups.values()], "Predictions", observe)
    return samples, dict(zip(["none", *groups], total.items.values(), strict=True))


def _shares(tallies: dict[str, list[Counter]], column: str) -> pd.DataFrame:
    """Each category's share and its shift from the intact model, with intervals over the pieces."""
    categories = sorted({category for pieces in tallies.values() for tally in pieces for category in tally})
    counts = {
        name: torch.tensor([[t[c] for c in categories] for t in pieces]).double() for name, pieces in tallies.items()
    }
    rows = [
        {"removed": name, column: category, **ratio_columns("share", table[:, index], table.sum(1))}
        | ratio_columns("shift", table[:, index] - counts["none"][:, index], table.sum(1))
        for name, table in counts.items()
        for index, category in enumerate(categories)
    ]
    return pd.DataFrame(rows)


def prediction_frequency(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PredictionFrequency:
    """The corpus frequency of what is predicted, with and without the dimensions. Options as in `dim_damage`.

    Tokens with no count fall in the bin -1, and are left out of the means.
    """
    table = count_table(backend_of(model), counts)
    samples, predicted = _predictions(model, texts, dims, sample=sample, max_tokens=max_tokens, seed=seed)
    logs = {name: [table[piece].log10().clamp(min=-1) for piece in pieces] for name, pieces in predicted.items()}
    totals = {
        name: torch.stack([torch.stack([x[x > -1].sum(), (x > -1).sum()]) for x in pieces]).T
        for name, pieces in logs.items()
    }
    (intact, intact_count), means = totals["none"], []
    for name, (total, count) in totals.items():
        # Each side is scaled by its own count, so that the paired differences sum to the difference of the means.
        change = total - intact * count.sum() / intact_count.sum()
        coverage = float(count.sum()) / sum(map(len, logs[name]))
        means.append(
            {
                "removed": name,
                "log10_count": float(total.sum() / count.sum()),
                **ratio_columns("shift", change, count),
                "coverage": coverage,
            }
        )
    bins = {name: [Counter(x.floor().int().tolist()) for x in pieces] for name, pieces in logs.items()}
    notes = coverage_notes(means[0]["coverage"])  # type: ignore[arg-type]
    made = provenance(**samples.facts(), dims=dims)
    return PredictionFrequency(
        table=_shares(bins, "log10_count"), means=pd.DataFrame(means), provenance=made, notes=notes
    )


def prediction_tags(
    model: Any,
    texts: Any,
    dims: Indices,
    *,
    tagger: Tagger | None = None,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PredictionTags:
    """The parts of speech of what is predicted, tagged inside its own text, with and without the dimensions.

    `tagger` is by default spaCy's small English model. A decoder predicts every token, so every seventh of its
    predictions is put into the text. Other options as in `dim_damage`.
    """
    tagger = tagger or spacy_tagger()
    samples, predicted = _predictions(model, texts, dims, sample=sample, max_tokens=max_tokens, seed=seed)
    tallies: dict[str, list[Counter]] = {name: [] for name in predicted}
    for row in progress(range(len(samples)), "Tagging"):
        batch = samples.batch([row])
        is_causal = samples.objective == "next-token"
        places = (batch.inputs.scored[0].nonzero()[:, 0] + is_causal).tolist()  # type: ignore[index]
        for name, pieces in predicted.items():
            filled = list(zip(places, pieces[row], strict=True))[:: round(1 / MASKED_SHARE) if is_causal else 1]
            tallies[name].append(Counter(_tags(samples.backend.tokenizer, batch, dict(filled), tagger)))
    return PredictionTags(table=_shares(tallies, "tag"), provenance=provenance(**samples.facts(), dims=dims))


def _tags(tokenizer: Any, batch: SampleBatch, filled: dict[int, int], tagger: Tagger) -> list[str]:
    """The tag of the word in which each predicted token ends."""

    def text_up_to(end: int) -> str:
        return tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False).rstrip()

    ids = [filled.get(place, token) for place, token in enumerate(batch.tokens[0].tolist())]
    words, tags = list(tagger(text_up_to(len(ids)))), []
    for place in filled:
        end = len(text_up_to(place + 1))
        is_written = bool(tokenizer.decode([ids[place]], skip_special_tokens=True).strip())
        tags.append(next((tag for start, stop, tag in words if is_written and start < end <= stop), "no word"))
    return tags


@cache
def spacy_tagger(name: str = "en_core_web_sm") -> Tagger:
    """Universal part-of-speech tags from a spaCy model."""
    try:
        pipeline = import_extra("spacy", "spacy").load(name, exclude=["parser", "ner", "lemmatizer"])
    except OSError as error:
        raise MissingExtraError(f"spaCy has no model {name!r}. Run python -m spacy download {name}.") from error
    return lambda text: [(word.idx, word.idx + len(word), word.pos_) for word in pipeline(text)]
