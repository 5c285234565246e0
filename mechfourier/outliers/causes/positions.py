"""Whether the dimensions come from the position embeddings."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import MAX_INDICES, Indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import SampleBatch
from mechfourier.engine.tally import Tally
from mechfourier.evaluation.verdicts import verdict
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import checked_dims, control_dims
from mechfourier.outliers.findings import dims_verdict, strongest
from mechfourier.outliers.states import check_enough_tokens, read_stream, sampled, stream_points
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PositionProfile(Result):
    """Each dimension's mean `magnitude` by `layer` and `position`. Rows marked `control` are random dimensions.

    Attributes:
        embeddings: Each dimension's root-mean-square `size` in the position embeddings, that size `over_median`, its
            `rank` among all dimensions, the position where it is largest, and as its `p_value` the share of all
            dimensions that are as large. Empty if the model learns none.
    """

    title = "Dimensions by position"
    glossary: ClassVar = {
        "size": ("number", "The dimension's root mean square in the position embeddings."),
        "over_median": ("ratio", "That size over the median dimension's."),
        "rank": ("label", "Its place among all dimensions, largest first."),
        "largest_at": ("label", "The position where it is largest."),
        "p_value": ("p_value", "The share of all dimensions that are at least as large there."),
    }

    embeddings: pd.DataFrame

    def summary(self) -> str:
        best = strongest(self.table, "magnitude")
        largest = ", ".join(
            f"{row.dim} at position {row.position} of layer {row.layer} ({row.magnitude:.3g})"
            for row in best.itertuples()
        )
        return f"Largest: {largest}. {dims_verdict(best, self.table)} {self._about_embeddings()}"

    def _about_embeddings(self) -> str:
        if self.embeddings.empty:
            return "The model learns no position embeddings."
        real = self.embeddings[~self.embeddings["control"]]
        ranks = ", ".join(f"{row.dim} ranks {row.rank}" for row in real.itertuples())
        sentence = f"By size in the position embeddings, {ranks}."
        if "p_value" not in real:
            return sentence
        p_values = dict(zip(real["dim"].map(str), real["p_value"], strict=True))
        return f"{sentence} {verdict(p_values, beats='the other dimensions there')}"

    def overview(self) -> pd.DataFrame:
        return self.embeddings

    def figure(self) -> Figure:
        table = charts.pool_controls(self.table, ["layer", "position"], "magnitude")
        return charts.heatmaps(table, "position", "layer", "magnitude", facet="dim", columns=3, title=self.title)


def position_profile(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    positions: int = 64,
    controls: int = DRAWS,
    skip_massive: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PositionProfile:
    """The dimensions' size in the position embeddings, and at each position of the hidden states.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        positions: How many positions to read, from the start of each piece.
        controls: How many random dimensions are measured beside them.
        skip_massive: Leave out each token that holds a massive value in any layer.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample and the random dimensions.
    """
    check_count("positions", positions, 1, MAX_INDICES)
    backend, draws = backend_of(model), Draws(controls, seed)
    dims = checked_dims(backend, dims)
    samples = sampled(backend, data, sample, max_tokens, seed, scored=False, skip_massive=skip_massive)
    columns = dims + control_dims(backend, dims, draws)

    def work(batch: SampleBatch) -> Tally:
        tokens = read_stream(batch)
        sizes, tally = tokens.stacked()[..., columns].abs().double(), Tally({"tokens": torch.tensor(len(tokens))})
        for position in tokens.positions[tokens.positions < positions].unique().tolist():
            here = tokens.positions == position
            tally.sums["sizes", position] = sizes[:, here].sum(1)
            tally.sums["count", position] = here.sum()
        return tally

    sums = samples.total(work, "Positions").sums
    check_enough_tokens(samples, float(sums.pop("tokens")), "a profile by position")
    seen = sorted({position for _, position in sums})
    if not seen:
        raise InputError(f"skip_massive=True leaves no token at the first {positions} positions. Raise positions=.")
    means = torch.stack([sums["sizes", position] / sums["count", position] for position in seen], dim=-1)
    index = pd.MultiIndex.from_product([stream_points(backend), columns, seen], names=["layer", "dim", "position"])
    table = index.to_frame(index=False)
    learnt = backend.position_embeddings()
    return PositionProfile(
        table=table.assign(control=~table["dim"].isin(dims), magnitude=means.flatten().numpy()),
        embeddings=pd.DataFrame() if learnt is None else _sizes(learnt, dims).loc[columns].reset_index(drop=True),
        provenance=provenance(
            **samples.facts(), dims=dims, positions=positions, controls=controls, max_tokens=max_tokens
        ),
    )


def _sizes(learnt: Float[Tensor, "pos d_model"], dims: list[int]) -> pd.DataFrame:
    size = pd.Series(learnt.square().mean(0).sqrt().numpy())
    columns = {
        "dim": size.index,
        "control": ~size.index.isin(dims),
        "size": size,
        "over_median": size / size.median(),
        "rank": size.rank(ascending=False, method="min").astype(int),
        "largest_at": learnt.abs().argmax(0).numpy(),
        "p_value": size.rank(ascending=False, method="max", pct=True),
    }
    return pd.DataFrame(columns)
