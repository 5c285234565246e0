"""How the dimensions set rare tokens apart from frequent ones."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.data.counts import Counts
from mechfourier.engine.samples import SampleBatch
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.dimensions.zeroing import checked_dims, control_dims
from mechfourier.outliers.findings import RANDOM_RANGE, dims_verdict, strongest
from mechfourier.outliers.states import LAYER_OR_EMBEDDING, check_enough_tokens, read_stream, sampled, stream_points
from mechfourier.plots import dimensions

_SMALLEST_GROUP = 5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FrequencyGeometry(Result):
    """By `layer` and `dim`: its mean on `rare` and on `frequent` tokens, and its `share` of the squared `distance`
    between the two groups' mean states. Rows marked `control` are random dimensions."""

    title = "Rare against frequent tokens"
    glossary: ClassVar = {
        **LAYER_OR_EMBEDDING,
        **{name: ("share", sentence) for name, (_, sentence) in RANDOM_RANGE.items()},
        "rare": ("number", "The dimension's mean on rare tokens."),
        "frequent": ("number", "The dimension's mean on frequent tokens."),
        "distance": ("number", "The distance between the two groups' mean states, over all dimensions."),
        "share": ("share", "The dimension's part of the squared distance."),
    }

    def summary(self) -> str:
        best = self.overview()
        shares = ", ".join(f"{row.dim}: {row.share:.1%} in layer {row.layer}" for row in best.itertuples())
        sentences = [f"Largest share of the groups' squared distance: {shares}."]
        if self.table["control"].any():
            sentences.append(f"Random dimensions reach {best['random_max'].max():.1%}.")
        return " ".join([*sentences, dims_verdict(best, self.table)])

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its share is largest, beside the random ones in theirs."""
        return strongest(self.table, "share")

    def figure(self) -> Figure:
        label = "share of the squared distance"
        return dimensions.lines_over_draws(self.table, "share", label=label, percent=True, title=self.title)


def frequency_geometry(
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
) -> FrequencyGeometry:
    """How the dimensions set rare tokens apart from frequent ones.

    The frequent tokens make up the commonest third of the counted corpus, and the rare ones its rarest third.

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
    dims, count_of = checked_dims(backend, dims), count_table(backend, counts)
    samples = sampled(backend, texts, sample, max_tokens, seed, scored=False, skip_massive=skip_massive)
    rare_up_to, frequent_from = _thirds(count_of)

    def work(batch: SampleBatch) -> Tally:
        tokens = read_stream(batch)
        tokens = tokens.where(tokens.ordinary)
        states, count = tokens.stacked().double(), count_of[tokens.ids]
        rare, frequent = (count > 0) & (count <= rare_up_to), (count >= frequent_from) & (count > rare_up_to)
        sizes = torch.tensor([rare.sum(), frequent.sum(), (count > 0).sum(), len(tokens)])
        return Tally({"rare": states[:, rare].sum(1), "frequent": states[:, frequent].sum(1), "sizes": sizes})

    sums = samples.total(work, "Rare and frequent tokens").sums
    rare_size, frequent_size, covered, ordinary = sums["sizes"].tolist()
    check_enough_tokens(samples, ordinary, "comparing rare and frequent tokens")
    notes = coverage_notes(covered / ordinary)
    if min(rare_size, frequent_size) < _SMALLEST_GROUP:
        raise InputError(
            f"The text has {rare_size:.0f} rare and {frequent_size:.0f} frequent tokens. "
            f"Give more text, with at least {_SMALLEST_GROUP} of each."
        )
    on_rare, on_frequent = sums["rare"] / rare_size, sums["frequent"] / frequent_size
    gaps = (on_frequent - on_rare).square()
    if not gaps.any():
        raise InputError(f"Rare and frequent tokens have the same mean state in every layer of {backend.name}.")
    parts = []
    for dim in dims + control_dims(backend, dims, draws):
        columns = {
            "layer": list(stream_points(backend)),
            "dim": dim,
            "control": dim not in dims,
            "rare": on_rare[:, dim].numpy(),
            "frequent": on_frequent[:, dim].numpy(),
            "distance": gaps.sum(1).sqrt().numpy(),
            "share": (gaps[:, dim] / gaps.sum(1)).numpy(),
        }
        parts.append(pd.DataFrame(columns))
    facts = {"rare_up_to": rare_up_to, "frequent_from": frequent_from, "coverage": covered / ordinary}
    return FrequencyGeometry(
        table=pd.concat(parts, ignore_index=True),
        provenance=provenance(**samples.facts(), **facts, dims=dims, controls=controls, max_tokens=max_tokens),
        notes=notes,
    )


def _thirds(counts: Tensor) -> list[float]:
    """The counts at which a third and two thirds of the corpus are reached, from its rarest token up."""
    ascending = counts.sort().values
    marks = counts.sum() * torch.tensor([1 / 3, 2 / 3], dtype=torch.float64)
    return ascending[torch.searchsorted(ascending.cumsum(0), marks)].tolist()
