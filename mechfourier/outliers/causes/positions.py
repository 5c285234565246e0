"""Whether the dimensions come from the position embeddings."""

from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import MAX_INDICES, Indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import listed, q_values
from mechfourier.outliers.causes.tracking import ReadOptions, Tracking, strongest, strongest_in_words
from mechfourier.plots import charts
from mechfourier.study import Batch


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PositionProfile(Result):
    """Each dimension's mean `magnitude` by `layer` and `position`. Rows marked `random` are of random dimensions.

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
        found = f"The mean magnitude {strongest_in_words(strongest(self.table, 'magnitude'), 'magnitude', '.3g')}"
        if self.embeddings.empty:
            return f"{found} The model learns no position embeddings."
        real = self.embeddings[~self.embeddings["random"]]
        ranks = listed(f"{row.dim} ranks {row.rank}" for row in real.itertuples())
        beyond = listed(real["dim"][[q <= LEVEL for q in q_values(real["p_value"])]]) or "none of them"
        return f"{found} By size in the position embeddings, {ranks}. That is beyond chance for {beyond}."

    def overview(self) -> pd.DataFrame:
        return self.embeddings

    def figure(self) -> Figure:
        table = self.table.assign(dim=self.table["dim"].astype(str).mask(self.table["random"], "random"))
        table = table.groupby(["dim", "layer", "position"], sort=False, as_index=False)["magnitude"].mean()
        return charts.heatmaps(table, "position", "layer", "magnitude", facet="dim", columns=3, title=self.title)


def position_profile(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    positions: int = 64,
    controls: int | None = None,
    **reading: Unpack[ReadOptions],
) -> PositionProfile:
    """The dimensions' size in the position embeddings, and at each position of the hidden states.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        positions: How many positions to read, from the start of each piece.
        controls: How many random dimensions are measured beside them. By default, enough for a verdict.
        **reading: `skip_massive` leaves out each token that holds a massive value in any layer. `sample`, `max_tokens`
            and `seed` are those of `Study`.
    """
    check_count("positions", positions, 1, MAX_INDICES)
    tracking = Tracking(model, data, dims, controls, **reading)

    def sums(batch: Batch) -> dict[Any, Any]:
        sizes = batch.stacked()[..., tracking.columns].abs().cpu().double()
        found: dict[Any, Any] = {"tokens": len(sizes)}
        for position in batch.positions[batch.positions < positions].unique().tolist():
            here = batch.positions == position
            found |= {("sizes", position): sizes[here].sum(0), ("count", position): here.sum()}
        return found

    total = tracking.total(sums, "Positions")
    tracking.check_enough(float(total.pop("tokens")), "a profile by position")
    if not (seen := sorted({position for _, position in total})):
        raise InputError(f"skip_massive=True leaves no token at the first {positions} positions. Raise positions=.")
    means = torch.stack([total["sizes", position] / total["count", position] for position in seen], dim=-1)
    learnt, embeddings = tracking.study.parts.position_embeddings(), pd.DataFrame()
    if learnt is not None:
        embeddings = _sizes(learnt, tracking.dims).loc[tracking.columns].reset_index(drop=True)
    return PositionProfile(
        table=tracking.table({"layer": tracking.layers, "dim": tracking.columns, "position": seen}, magnitude=means),
        embeddings=embeddings,
        provenance=tracking.provenance(positions=positions),
    )


def _sizes(learnt: Float[Tensor, "pos d_model"], dims: list[int]) -> pd.DataFrame:
    size = pd.Series(learnt.square().mean(0).sqrt().numpy())
    columns = {
        "dim": size.index,
        "random": ~size.index.isin(dims),
        "size": size,
        "over_median": size / size.median(),
        "rank": size.rank(ascending=False, method="min").astype(int),
        "largest_at": learnt.abs().argmax(0).numpy(),
        "p_value": size.rank(ascending=False, method="max", pct=True),
    }
    return pd.DataFrame(columns)
