"""How the dimensions set rare tokens apart from frequent ones."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.data.counts import Counts
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import backend_of
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.dimensions.zeroing import RANDOM_DIMS, checked_dims, random_dims
from mechfourier.outliers.states import read_stream, stream_points
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FrequencyGeometry(Result):
    """By `layer` and `dim`: its mean on `rare` and on `frequent` tokens, and its `share` of the squared `distance`
    between the two groups' mean states. Rows marked `control` are random dimensions."""

    title = "Rare against frequent tokens"

    def summary(self) -> str:
        best = ", ".join(f"{row.dim}: {row.share:.1%} in layer {row.layer}" for row in self.overview().itertuples())
        control = self.table.query("control")["share"].mean()
        return f"Largest share of the groups' squared distance: {best}. Random dimensions average {control:.2%}."

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its share is largest."""
        return self.table.loc[self.table.query("not control").groupby("dim", sort=False)["share"].idxmax()]

    def figure(self) -> Figure:
        table, labels = charts.pool_controls(self.table, ["layer"], "share"), {"share": "share of the squared distance"}
        return charts.chart("line", table, "layer", "share", color="dim", labels=labels, percent=True, title=self.title)


def frequency_geometry(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> FrequencyGeometry:
    """How the dimensions set rare tokens apart from frequent ones. Options as in `dim_damage`.

    The frequent tokens make up the commonest third of the counted corpus, and the rare ones its rarest third.
    """
    backend = backend_of(model)
    dims, table = checked_dims(backend, dims), count_table(backend, counts)
    samples = Samples(backend, texts, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    ascending = table.sort().values
    rare, frequent = ascending[
        torch.searchsorted(ascending.cumsum(0), table.sum() * torch.tensor([1 / 3, 2 / 3]).double())
    ]

    def work(batch: SampleBatch) -> Tally:
        states, count = read_stream(samples, batch), table[batch.tokens] * batch.ordinary
        groups = {"rare": (count > 0) & (count <= rare), "frequent": (count >= frequent) & (count > rare)}
        sums = {name: states[:, kept].double().sum(1) for name, kept in groups.items()}
        return Tally(
            sums | {"sizes": torch.stack([kept.sum() for kept in (*groups.values(), count > 0, batch.ordinary)])}
        )

    sums = samples.total(work, "Rare and frequent tokens").sums
    rare_size, frequent_size, covered, ordinary = sums["sizes"].tolist()
    notes = coverage_notes(covered / ordinary)
    if not (rare_size and frequent_size):
        raise InputError(
            f"The text has {rare_size:.0f} rare and {frequent_size:.0f} frequent tokens. Give more text, with both."
        )
    on_rare, on_frequent = sums["rare"] / rare_size, sums["frequent"] / frequent_size
    gaps = (on_frequent - on_rare).square()
    rows = [
        (
            layer,
            dim,
            dim not in dims,
            *map(float, (on_rare[i, dim], on_frequent[i, dim], gaps[i].sum().sqrt(), gaps[i, dim] / gaps[i].sum())),
        )
        for dim in dims + random_dims(backend, dims, RANDOM_DIMS, random.Random(seed))
        for i, layer in enumerate(stream_points(backend))
    ]
    return FrequencyGeometry(
        table=pd.DataFrame(rows, columns=["layer", "dim", "control", "rare", "frequent", "distance", "share"]),
        provenance=provenance(
            **samples.facts(), dims=dims, rare_up_to=rare, frequent_from=frequent, coverage=covered / ordinary
        ),
        notes=notes,
    )
