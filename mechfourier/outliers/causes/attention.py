"""Whether a dimension's size tracks the attention that its token receives."""

from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, Point
from mechfourier.core.result import Result
from mechfourier.outliers.causes.correlation import moments, pearson, with_and_without_special
from mechfourier.outliers.causes.tracking import STRONGEST, ReadOptions, Tracking, strongest, strongest_in_words
from mechfourier.plots import charts, dimensions
from mechfourier.study import Batch


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionCorrelation(Result):
    """`pearson` correlation of a dimension's magnitude after a block with the attention that a token receives in it.

    Rows are by `layer`, `head`, `dim`, and with or without `special_tokens`. Those marked `random` are controls. A
    correlation is empty where the dimension or the attention is constant.

    Attributes:
        by_layer: The same for the attention averaged over a layer's heads.
    """

    title = "Correlation with attention received"
    glossary: ClassVar = {
        **STRONGEST,
        "pearson": ("change", "The correlation of the dimension's magnitude with the attention that a token receives."),
    }

    by_layer: pd.DataFrame

    def summary(self) -> str:
        found = strongest_in_words(self.overview(), "pearson", "+.2f")
        return f"With special tokens, the correlation of size with the attention of all heads {found}"

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its correlation is strongest, beside the random ones in theirs."""
        return strongest(self.by_layer.query("special_tokens"), "pearson")

    def figure(self) -> Figure:
        table = self.table.assign(
            panel=np.where(self.table["random"], "random", self.table["dim"].astype(str)),
            tokens=np.where(self.table["special_tokens"], "with special ones", "without special ones"),
        )
        table = table.groupby(["tokens", "panel", "layer", "head"], sort=False, as_index=False)["pearson"].mean()
        return charts.heatmaps(
            table, "head", "layer", "pearson", facet="panel", slider="tokens", columns=3, signed=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        panels = np.where(self.by_layer["special_tokens"], "With special tokens", "Without special tokens")
        title = "Correlation with the attention received from all heads"
        lines = dimensions.lines_over_draws(self.by_layer.assign(panel=panels), "pearson", facet="panel", title=title)
        return [self.figure(), lines]


def received(pattern: Float[Tensor, "query head key"]) -> Float[Tensor, "query head"]:
    """The mean attention that each token of one example gets from the tokens that can see it.

    How far a query sees, back and ahead, is read from the pattern itself, so that any causal mask or window counts.
    """
    pattern, places = pattern[..., : len(pattern)], torch.arange(len(pattern), device=pattern.device)
    is_seen = pattern.amax(1) > 0
    first, from_end = is_seen.max(1).indices, is_seen.flip(1).max(1).indices
    back, ahead = (int(reach[is_seen.any(1)].max()) for reach in (places - first, places.flip(0) - from_end))
    watchers = (places + back).clamp(max=len(places) - 1) - (places - ahead).clamp(min=0) + 1
    return pattern.sum(0).T / watchers[:, None]


def attention_correlation(
    model: Any, data: Any, dims: Indices, *, controls: int | None = None, **reading: Unpack[ReadOptions]
) -> AttentionCorrelation:
    """Correlate a dimension's magnitude in each token with the attention that the token receives, by layer and head.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        controls: How many random dimensions are measured beside them. By default, enough for a verdict.
        **reading: `skip_massive` leaves out each token that holds a massive value in any layer. `sample`, `max_tokens`
            and `seed` are those of `Study`.
    """
    tracking = Tracking(model, data, dims, controls, **reading)
    parts = tracking.study.parts
    layers, heads = [point.layer or 0 for point in parts.points(["pattern"])], parts.n_heads

    def reduce(point: Point, x: Tensor, batch: Batch) -> Tensor:
        return torch.cat([received(own) for own in batch.by_row(x)]) if point.site == "pattern" else x

    def sums(batch: Batch) -> dict[str, Tensor]:
        sizes, by_head = batch.stacked("resid")[..., tracking.columns].abs(), batch.stacked("pattern")
        attention = torch.cat([by_head, by_head.mean(2, keepdim=True)], dim=2)
        return moments(sizes, attention, with_and_without_special(batch.ordinary))

    total = tracking.total(sums, "Attention correlation", sites=["pattern", "resid"], layers=layers, reduce=reduce)
    tracking.check_enough(float(total["count"][0]), "a correlation")
    r, axes = pearson(total), {"special_tokens": [False, True], "layer": layers}
    return AttentionCorrelation(
        table=tracking.table(axes | {"head": range(heads), "dim": tracking.columns}, pearson=r[:, :, :heads]),
        by_layer=tracking.table(axes | {"dim": tracking.columns}, pearson=r[:, :, heads]),
        provenance=tracking.provenance(),
    )
