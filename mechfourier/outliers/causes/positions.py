"""Whether the dimensions come from the position embeddings."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices
from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import RANDOM_DIMS, checked_dims, random_dims
from mechfourier.outliers.states import read_stream, real_positions, stream_points
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PositionProfile(Result):
    """Each dimension's mean `magnitude` by `layer` and `position`. Rows marked `control` are random dimensions.

    Attributes:
        embeddings: Each dimension's root-mean-square `size` in the position embeddings, that size `over_median`, its
            `rank` among all dimensions, and the position where it is largest. Empty if the model learns none.
    """

    title = "Dimensions by position"

    embeddings: pd.DataFrame

    def summary(self) -> str:
        tops = self.table.loc[self.table.query("not control").groupby("dim", sort=False)["magnitude"].idxmax()]
        largest = ", ".join(
            f"{row.dim} at position {row.position} of layer {row.layer} ({row.magnitude:.3g})"
            for row in tops.itertuples()
        )
        ranks = ", ".join(f"{row.dim} ranks {row.rank}" for row in self.embeddings.itertuples() if not row.control)
        return f"Largest: {largest}. " + (
            f"By size in the position embeddings, {ranks}." if ranks else "The model learns no position embeddings."
        )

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
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PositionProfile:
    """The dimensions' size in the position embeddings, and at each of the first `positions` of the hidden states."""
    backend = backend_of(model)
    dims = checked_dims(backend, dims)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    columns = dims + random_dims(backend, dims, RANDOM_DIMS, random.Random(seed))

    def work(batch: SampleBatch) -> Tally:
        states = read_stream(samples, batch)
        real = real_positions(batch, states[0])
        sizes = torch.where(real[..., None], states[..., columns].abs(), 0).double().sum(1).mT
        fit = (0, positions - real.shape[1])  # Pads a short batch, and cuts a long one.
        return Tally({"sizes": torch.nn.functional.pad(sizes, fit), "count": torch.nn.functional.pad(real.sum(0), fit)})

    sums = samples.total(work, "Positions").sums
    index = pd.MultiIndex.from_product(
        [stream_points(backend), columns, range(positions)], names=["layer", "dim", "position"]
    )
    table = index.to_frame(index=False).assign(
        control=lambda t: ~t["dim"].isin(dims), magnitude=(sums["sizes"] / sums["count"]).flatten().numpy()
    )
    embeddings = pd.DataFrame()
    if (learnt := backend.position_embeddings()) is not None:
        size = pd.Series(learnt.square().mean(0).sqrt().numpy())
        facts = {
            "size": size,
            "over_median": size / size.median(),
            "rank": size.rank(ascending=False, method="min").astype(int),
        }
        embeddings = pd.DataFrame(
            {
                "dim": size.index,
                "control": ~size.index.isin(dims),
                **facts,
                "largest_at": learnt.abs().argmax(0).numpy(),
            }
        )
        embeddings = embeddings.loc[columns].reset_index(drop=True)
    return PositionProfile(
        table=table.dropna(ignore_index=True),
        embeddings=embeddings,
        provenance=provenance(**samples.facts(), dims=dims),
    )
