"""The two halves together: how much of the Fourier features lives in the outlier dimensions."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices
from mechfourier.core.errors import check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.legacy import Judge, Outcomes, over_prompts, prepare
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.filters.choice import chosen_or_peaks
from mechfourier.fourier.space import NumberSpace, Periods
from mechfourier.fourier.transform import transform
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts
from mechfourier.outliers.dimensions.zeroing import checked_dims, random_dims, removal, removal_points
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Overlap(Result):
    """For each `period`: the `share` of its readout directions' squared length that lies in the dimensions, and the
    part of its amplitude in the logits that is `kept` when they are zeroed. `control_*` are for random dimensions.

    Attributes:
        scores: Accuracy and loss intact, without the dimensions, and without as many random ones.
    """

    title = "Fourier features and outlier dimensions"

    scores: pd.DataFrame

    def summary(self) -> str:
        means, (intact, without, control) = self.table.mean(), self.scores["accuracy"]
        return (
            f"Dimensions {self.provenance['dims']} hold {means['share']:.2%} of these periods' directions (random ones "
            f"{means['control_share']:.2%}). Zeroing them keeps {means['kept']:.0%} of the amplitude (random "
            f"{means['control_kept']:.0%}); accuracy goes from {intact:.1%} to {without:.1%} (random {control:.1%})."
        )

    def figure(self) -> Figure:
        panels = {"share": "share of the period's directions", "kept": "amplitude kept after zeroing"}
        table = pd.concat(
            charts.series(
                self.table, {name: "these dimensions", f"control_{name}": "random dimensions"}, "value"
            ).assign(panel=title)
            for name, title in panels.items()
        )
        table["period"] = table["period"].map("{:.4g}".format)
        figure = charts.chart(
            "bar",
            table,
            "period",
            "value",
            color="series",
            facet="panel",
            shared_y=False,
            labels={"value": ""},
            title=self.title,
        )
        return figure.update_yaxes(tickformat=".3~%")


def outlier_overlap(
    model: Any,
    problems: Problems,
    dims: Indices,
    *,
    periods: Periods | None = None,
    numbers: Numbers = None,
    controls: int = 3,
    seed: int = 0,
) -> Overlap:
    """Set some dimensions, such as the outliers, against the Fourier features (by default the lens's peaks)."""
    check_count("controls", controls)
    backend, rng = backend_of(model), random.Random(seed)
    dims, points, space = checked_dims(backend, dims), removal_points(backend), NumberSpace(backend, numbers)
    found = prepare(backend, problems, numbers)
    chosen = torch.tensor(chosen_or_peaks(model, problems, space, periods, None, numbers)) - 1
    groups = [dims, *(random_dims(backend, dims, len(dims), rng) for _ in range(controls))]
    conditions, judge = [[], *(removal(backend, group, points) for group in groups)], Judge(backend, problems, found)
    tokens = list(space.spelling.token_ids[: space.size])

    def work(batch: PromptBatch) -> Tally:
        # The model's own logits, since zeroing reaches the final norm, which the lens reads through intact.
        tally = judge.tally(batch, conditions, lambda _, x: {"amplitude": transform(x[:, tokens]).abs().cpu()})
        tally.sums["amplitude"] = tally.rows.pop("amplitude").sum(0)[:, chosen]
        return tally

    total = over_prompts(backend, found.rows, work, "Overlap", trial=conditions[1])
    outcomes, kept = Outcomes.of(total, problems), total.sums["amplitude"][1:] / total.sums["amplitude"][0]
    weight = space.rows[chosen].square().sum(1)
    share = weight[:, dims].sum(1) / weight.sum(1)
    # What as many other dimensions hold on average, which needs no sampling.
    control_share = (1 - share) * len(dims) / (backend.d_model - len(dims))
    columns = {
        "period": space.periods[chosen],
        "share": share,
        "control_share": control_share,
        "kept": kept[0],
        "control_kept": kept[1:].mean(0),
    }
    control = {"accuracy": float(outcomes.correct[:, 2:].double().mean()), "loss": float(outcomes.loss[:, 2:].mean())}
    scores = [
        {"removed": "none", **outcomes.scores(0)},
        {"removed": "dims", **outcomes.scores(1)},
        {"removed": "random", **control},
    ]
    return Overlap(
        table=pd.DataFrame({name: values.numpy() for name, values in columns.items()}),
        scores=pd.DataFrame(scores),
        provenance=provenance(
            **model_facts(backend), **space.facts(), dims=dims, examples=len(problems), controls=controls, seed=seed
        ),
        notes=outcomes.notes(backend),
    )
