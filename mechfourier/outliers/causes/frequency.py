"""Whether a dimension's size tracks how frequent the token is."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, warn
from mechfourier.core.result import Result, provenance
from mechfourier.data.counts import Counts
from mechfourier.engine.samples import SampleBatch
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import Backend, backend_of
from mechfourier.outliers.causes.correlation import (
    SPECIAL_TOKENS,
    listed_correlations,
    pearson,
    spearman,
    spooling,
    varies,
)
from mechfourier.outliers.dimensions.zeroing import checked_dims, control_dims
from mechfourier.outliers.findings import RANDOM_RANGE, dims_verdict, strongest
from mechfourier.outliers.states import LAYER_OR_EMBEDDING, check_enough_tokens, read_stream, sampled, stream_points
from mechfourier.plots import dimensions

_GOOD_COVERAGE = 0.9


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FrequencyCorrelation(Result):
    """`pearson` and `spearman` correlation of a dimension's magnitude with the token's count.

    Rows are by `layer` (-1 is the embedding), `dim`, and with or without `special_tokens`. Those marked `control` are
    random dimensions. A correlation is empty where the dimension is constant.

    Attributes:
        coverage: The share of the text's ordinary tokens that have a count. The others are left out.
    """

    title = "Correlation with token frequency"
    glossary: ClassVar = {
        **LAYER_OR_EMBEDDING,
        **SPECIAL_TOKENS,
        **RANDOM_RANGE,
        "pearson": ("change", "The correlation of the dimension's magnitude with the token's count."),
        "spearman": ("change", "The correlation of their ranks."),
    }

    coverage: float

    def summary(self) -> str:
        best = self.overview()
        return (
            f"Strongest Pearson r without special tokens: {listed_correlations(best)} "
            f"{dims_verdict(best, self.table)} Coverage is {self.coverage:.1%}."
        )

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its Pearson correlation is strongest, beside the random ones in theirs."""
        return strongest(self.table.query("not special_tokens"), "pearson")

    def figure(self) -> Figure:
        table = self.table.melt(["layer", "dim", "control", "special_tokens"], var_name="kind", value_name="r")
        tokens = np.where(table["special_tokens"], ", with special tokens", ", without special tokens")
        table["panel"] = table["kind"].str.title() + tokens
        return dimensions.lines_over_draws(table, "r", facet="panel", title=self.title)


def count_table(backend: Backend, counts: Counts) -> Tensor:
    """Each token id's count, for every id that the model can read or write."""
    if backend.modality != "text":
        raise InputError(f"Token frequency needs a model of text, but {backend.name} takes {backend.modality}.")
    if not isinstance(counts, Counts):
        raise InputError("counts= takes what mf.count_tokens or mf.read_counts returns.")
    table = counts.by_id(backend.tokenizer)
    return torch.nn.functional.pad(table, (0, max(0, backend.vocab_size - len(table))))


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
    controls: int = DRAWS,
    skip_massive: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> FrequencyCorrelation:
    """Correlate a dimension's magnitude in each token with that token's count in a corpus, layer by layer.

    Args:
        model: A TransformerLens model.
        texts: The texts whose hidden states are read.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        counts: How often each token occurs in a corpus, from `mf.count_tokens` or `mf.read_counts`.
        controls: How many random dimensions are measured beside them.
        skip_massive: Leave out each token that holds a massive value in any layer.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample and the random dimensions.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    dims, count_of, points = checked_dims(backend, dims), count_table(backend, counts), stream_points(backend)
    samples = sampled(backend, texts, sample, max_tokens, seed, scored=False, skip_massive=skip_massive)
    columns = dims + control_dims(backend, dims, draws)
    with spooling(backend) as spool:

        def work(batch: SampleBatch) -> Tally:
            tokens = read_stream(batch)
            known = tokens.where(count_of[tokens.ids] > 0)
            spool.append("tokens", torch.stack([known.ids, known.ordinary], dim=1))
            for layer, point in points.items():
                spool.append(layer, known.states[point][:, columns].abs())
            return Tally({"covered": known.ordinary.sum(), "ordinary": tokens.ordinary.sum()})

        sums = samples.total(work, "Frequency correlation").sums
        check_enough_tokens(samples, float(sums["ordinary"]), "a correlation")
        coverage = float(sums["covered"] / sums["ordinary"])
        notes = coverage_notes(coverage)
        check_enough_tokens(samples, float(sums["covered"]), "a correlation", "tokens that have a count")
        ids, ordinary = spool.recall("tokens", 2).astype(int).T
        count = count_of.numpy()[ids]
        subsets = {False: ordinary > 0, True: np.ones(len(ids), dtype=bool)}
        if not varies(count[subsets[False]]):
            raise InputError("All the text's tokens have the same count, so nothing can track it. Count more text.")
        rows = []
        for layer in points:
            sizes = spool.recall(layer, len(columns))
            linear = {special: pearson(sizes[kept], count[kept]) for special, kept in subsets.items()}
            ranked = {special: spearman(sizes[kept], count[kept]) for special, kept in subsets.items()}
            for column, dim in enumerate(columns):
                for special in subsets:
                    rows.append(
                        (layer, dim, dim not in dims, special, linear[special][column], ranked[special][column])
                    )
    return FrequencyCorrelation(
        table=pd.DataFrame(rows, columns=["layer", "dim", "control", "special_tokens", "pearson", "spearman"]),
        coverage=coverage,
        provenance=provenance(
            **samples.facts(), dims=dims, controls=controls, max_tokens=max_tokens, tokens=int(sums["covered"])
        ),
        notes=notes,
    )
