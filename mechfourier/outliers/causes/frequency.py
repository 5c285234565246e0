"""Whether a dimension's size tracks how frequent the token is."""

from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy import stats
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, warn
from mechfourier.core.result import Result
from mechfourier.data import Counts
from mechfourier.outliers.causes.correlation import moments, pearson, with_and_without_special
from mechfourier.outliers.causes.tracking import (
    LAYER_OR_EMBEDDING,
    STRONGEST,
    ReadOptions,
    Tracking,
    strongest,
    strongest_in_words,
)
from mechfourier.plots import dimensions
from mechfourier.study import Batch, Parts, Tally

_GOOD_COVERAGE = 0.9
_MOST_RANKED = 100_000


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FrequencyCorrelation(Result):
    """`pearson` and `spearman` correlation of a dimension's magnitude with the token's count.

    Rows are by `layer` (-1 is the embedding), `dim`, and with or without `special_tokens`. Those marked `random` are
    random dimensions. A correlation is empty where the dimension is constant. Ranks cannot be summed batch by batch, so
    beyond 100,000 tokens `spearman` is of evenly spaced pieces that hold about so many.

    Attributes:
        coverage: The share of the text's ordinary tokens that have a count. The others are left out.
    """

    title = "Correlation with token frequency"
    glossary: ClassVar = {
        **LAYER_OR_EMBEDDING,
        **STRONGEST,
        "pearson": ("change", "The correlation of the dimension's magnitude with the token's count."),
        "spearman": ("change", "The correlation of their ranks."),
    }

    coverage: float

    def summary(self) -> str:
        found = strongest_in_words(self.overview(), "pearson", "+.2f")
        return (
            f"Without special tokens, the correlation of size with frequency {found} "
            f"{self.coverage:.1%} of the tokens have a count."
        )

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its Pearson correlation is strongest, beside the random ones in theirs."""
        return strongest(self.table.query("not special_tokens"), "pearson")

    def figure(self) -> Figure:
        table = self.table.melt(["layer", "dim", "random", "special_tokens"], var_name="kind", value_name="r")
        tokens = np.where(table["special_tokens"], ", with special tokens", ", without special tokens")
        table["panel"] = table["kind"].str.title() + tokens
        return dimensions.lines_over_draws(table, "r", facet="panel", title=self.title)


def count_table(parts: Parts, counts: Counts) -> Tensor:
    """Each token id's count, for every id that the model can read or write."""
    if parts.modality != "text":
        raise InputError(f"Token frequency needs a model of text, but {parts.name} takes {parts.modality}.")
    if not isinstance(counts, Counts):
        raise InputError("counts= takes what mf.count_tokens or mf.read_counts returns.")
    table = counts.by_id(parts.tokenizer)
    return torch.nn.functional.pad(table, (0, max(0, parts.vocab_size - len(table))))


def coverage_notes(coverage: float) -> list[str]:
    if not coverage > 0:
        raise InputError("No token of the text has a count. The counts are for another tokenizer or another language.")
    if coverage >= _GOOD_COVERAGE:
        return []
    question = "Are the counts for this tokenizer?"
    return [warn(f"Only {coverage:.0%} of the tokens have a count; the rest are left out. {question}")]


def frequency_correlation(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    controls: int | None = None,
    **reading: Unpack[ReadOptions],
) -> FrequencyCorrelation:
    """Correlate a dimension's magnitude in each token with that token's count in a corpus, layer by layer.

    Args:
        model: A TransformerLens model.
        texts: The texts whose hidden states are read.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        counts: How often each token occurs in a corpus, from `mf.count_tokens` or `mf.read_counts`.
        controls: How many random dimensions are measured beside them. By default, enough for a verdict.
        **reading: `skip_massive` leaves out each token that holds a massive value in any layer. `sample`, `max_tokens`
            and `seed` are those of `Study`.
    """
    tracking = Tracking(model, texts, dims, controls, **reading)
    count_of = count_table(tracking.study.parts, counts)
    every = 1 + sum(map(len, tracking.study.token_ids)) // _MOST_RANKED

    def tally(batch: Batch) -> Tally:
        known = batch.where(count_of[batch.token_ids] > 0)
        sizes, count = known.stacked()[..., tracking.columns].abs().cpu(), count_of[known.token_ids]
        sums = _moments(sizes, count, with_and_without_special(known.ordinary)) | {"ordinary": batch.ordinary.sum()}
        pieces = zip(batch.rows, *map(known.by_row, (sizes, count, known.ordinary)), strict=True)
        ranked = [[x.clone() for x in own] if row % every == 0 else None for row, *own in pieces]
        return Tally(sums, items={"ranked": ranked})

    total = tracking.total(tally, "Frequency correlation")
    covered, ordinary = int(total.sums["count"][0]), int(total.sums["ordinary"])
    tracking.check_enough(ordinary, "a correlation")
    notes = coverage_notes(covered / ordinary)
    tracking.check_enough(covered, "a correlation", "tokens that have a count")
    sizes, count, is_ordinary = map(torch.cat, zip(*filter(None, total.items["ranked"]), strict=True))
    if len(count[is_ordinary].unique()) < 2:
        raise InputError("All the text's tokens have the same count, so nothing can track it. Count more text.")
    linear = pearson(total.sums)[:, :, 0]
    ranked = torch.stack([_spearman(sizes[kept], count[kept]) for kept in with_and_without_special(is_ordinary)])
    correlations = {"pearson": linear, "spearman": ranked.masked_fill(linear.isnan(), torch.nan)}
    axes = {"layer": tracking.layers, "dim": tracking.columns, "special_tokens": [False, True]}
    return FrequencyCorrelation(
        table=tracking.table(axes, **{name: r.permute(1, 2, 0) for name, r in correlations.items()}),
        coverage=covered / ordinary,
        provenance=tracking.provenance(tokens=covered),
        notes=notes,
    )


def _moments(sizes: Tensor, count: Tensor, subsets: Tensor) -> dict[str, Tensor]:
    return moments(sizes, count[:, None, None].expand(-1, sizes.shape[1], 1), subsets)


def _spearman(sizes: Float[Tensor, "token layer dim"], count: Float[Tensor, " token"]) -> Float[Tensor, "layer dim"]:
    def ranks(values: Tensor) -> Tensor:
        return torch.from_numpy(stats.rankdata(values.numpy(), axis=0))

    count, everything = ranks(count), torch.ones(1, len(count), dtype=torch.bool)
    return torch.cat([pearson(_moments(ranks(own), count, everything))[0, :, 0] for own in sizes.split(1, dim=1)])
