"""The two halves together: how much of the Fourier features lives in the outlier dimensions."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import p_value, ratio_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.dataset import Measures
from mechfourier.evaluation.evidence import (
    CONTROL_EXAMPLES,
    Evidence,
    Trial,
    check_control_examples,
    removal_table,
    weigh,
)
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.filters.choice import choose_waves, notes_in
from mechfourier.fourier.filters.columns import shown
from mechfourier.fourier.space import NumberSpace, Periods, period_of, wave_name
from mechfourier.interventions.controls import DRAWS, Draws, pushes
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import checked_dims, zero_dims
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws

_ROUNDING = 1e-5
_MEASURES = {"share": "share of the wave's directions", "kept": "amplitude kept after zeroing"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Overlap(Result):
    """For each `period`: how much of it lies in some dimensions, and what zeroing them does to it.

    `share` is the part of its readout directions' squared length that lies in the dimensions, and `kept` the part of
    its amplitude in the logits that is left without them. `control_*` are for as many random dimensions, with the
    range of the draws, and `push_control_kept` for a random push of the same length. `share_p_value` asks whether the
    dimensions hold more than random ones, and `p_value` whether less is kept than under both controls.

    Attributes:
        scores: Accuracy and loss intact, without the dimensions, and without as many random ones. The last is the mean
            of the draws, with their range.
        draws: For each period, every draw after the real dimensions on the same problems.
    """

    title = "Fourier features and outlier dimensions"
    glossary: ClassVar = {
        "share": ("share", "How much of the squared length of the period's readout lies in the dimensions."),
        "control_share": ("share", "How much lies in as many random dimensions."),
        "kept": ("share", "How much of the period's amplitude in the logits is left when the dimensions are zeroed."),
        "control_kept": ("share", "How much is left when random dimensions are zeroed."),
        "p_value": ("p_value", "How often a draw leaves as little amplitude, for the control that comes closest."),
        "push_control_kept": ("share", "How much is left under a random push of the same length."),
    }

    scores: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        means, (intact, without, _) = self.table.mean(), self.scores["accuracy"]
        opening = (
            f"Dimensions {self.provenance['dims']} hold {means['share']:.2%} of these waves' directions (random ones "
            f"{means['control_share']:.2%}). Zeroing them keeps {means['kept']:.0%} of the amplitude, and accuracy "
            f"goes from {intact:.1%} to {without:.1%}."
        )
        if "p_value" not in self.table:
            return f"{opening} Zeroing random ones keeps {means['control_kept']:.0%}."
        findings = {"the rise in loss": self.scores["p_value"][1]}
        findings |= {f"the fall of {row.wave}": row.p_value for row in self._named(self.table).itertuples()}
        return f"{opening} {verdict(findings)}"

    def overview(self) -> pd.DataFrame:
        wave = "frequency" if "frequency" in self.table else "period"
        names = [wave, "share", "control_share", "kept", "control_kept", "push_control_kept", "p_value"]
        return shown(self.table, names)

    def figure(self) -> Figure:
        """The amplitude that each period keeps, in front of the random draws."""
        return self._means_figure() if self.draws.empty else self._beside_draws("kept")

    def figures(self) -> list[Figure]:
        return [self.figure()] if self.draws.empty else [self.figure(), self.share_figure()]

    def share_figure(self) -> Figure:
        """The dimensions' share of each period's directions, in front of the random draws."""
        if self.draws.empty:
            raise InputError("This result holds no draws. Run it with controls=19.")
        return self._beside_draws("share").update_xaxes(tickformat=".3~%")

    def _beside_draws(self, value: str) -> Figure:
        real, draws = self._named(self.table), self._named(self.draws.dropna(subset=value))
        return beside_draws(real, draws, "wave", value, label=_MEASURES[value], title=self.title, percent=True)

    def _means_figure(self) -> Figure:
        panels = []
        for name, title in _MEASURES.items():
            names = {name: "these dimensions", f"control_{name}": "random dimensions"}
            panels.append(charts.series(self._named(self.table), names, "value").assign(panel=title))
        table, labels = pd.concat(panels), {"value": "", "wave": ""}
        figure = charts.chart(
            "bar",
            table,
            "wave",
            "value",
            color="series",
            facet="panel",
            shared_y=False,
            labels=labels,
            title=self.title,
        )
        return figure.update_yaxes(tickformat=".3~%")

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(wave=[wave_name(self.provenance, period) for period in table["period"]])


def outlier_overlap(
    model: Any,
    problems: Problems,
    dims: Indices,
    *,
    periods: Periods | None = None,
    validation: Problems | None = None,
    numbers: Numbers = None,
    controls: int = DRAWS,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> Overlap:
    """Set some dimensions, such as the outliers, against the Fourier features.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        dims: The dimensions, which are zeroed as `zero_dims` does.
        periods: The periods, on the bins or between them. By default, those that track the answer.
        validation: Other problems, on which the default periods are chosen. Without them, a part of `problems` is
            set aside for that, and is not scored.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each control gets: as many random other dimensions, and a push of the same length.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems are set aside.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    check_control_examples(control_examples)
    dims, space = checked_dims(backend, dims), NumberSpace(backend, numbers, problems=problems)
    if not (rest := sorted(set(range(backend.d_model)) - set(dims))):
        raise InputError("dims= holds every dimension, so none is left to compare with.")
    groups = [dims, *draws.subsets("dims", rest, min(len(dims), len(rest)))]
    real, *random = (zero_dims(group)._bind(backend) for group in groups)
    choice = choose_waves(backend, space, problems, periods, None, validation, seed)
    tokens, fit = list(space.spelling.token_ids[: space.size]), space.fit(choice.frequencies)

    def amplitudes(_batch: object, logits: Tensor) -> Measures:
        # The model's own logits, since zeroing reaches the final norm, which the lens reads through intact.
        return {"amplitude": torch.einsum("pn,wcn->pwc", logits[:, tokens].cpu().double(), fit).norm(dim=-1)}

    trial = Trial([real], {"dims": [[draw] for draw in random], "push": [[push] for push in pushes(real, draws)]})
    evidence = weigh(choice.problems, {"dims": trial}, "Overlap", control_examples=control_examples, observe=amplitudes)
    before, after = evidence.intact["amplitude"], evidence.scores["dims"]["amplitude"]
    weight = space.coefficient_rows(choice.frequencies).square().sum(1)
    shares = [weight[:, group].sum(1) / weight.sum(1) for group in groups]
    periods = [period_of(space, frequency) for frequency in choice.frequencies]
    measures, rows = _measures(evidence, periods, shares), []
    for wave, period in enumerate(periods):
        share = float(shares[0][wave])
        expected = (1 - share) * min(len(dims), len(rest)) / len(rest)  # The exact mean, which needs no sampling.
        row = {**space.frequency_column(choice.frequencies[wave]), "period": period}
        row |= {"share": share, "control_share": expected}
        row |= ratio_columns("kept", after[:, wave], before[:, wave])
        rows.append(row | _control_columns(measures[measures["period"] == period]))
    facts = {"dims": dims, "controls": controls, "control_examples": len(evidence.rows), "seed": seed}
    return Overlap(
        table=pd.DataFrame(rows),
        scores=removal_table(evidence, "dims", "dims"),
        draws=measures if controls else pd.DataFrame(),
        provenance=provenance(**choice.facts(space), **facts),
        notes=choice.notes + notes_in(space, choice.problems, evidence.intact) + evidence.notes(),
    )


def _measures(evidence: Evidence, periods: list[float], shares: list[Tensor]) -> pd.DataFrame:
    """Each period's `share` and `kept` on the draws' problems. `shares` are the real dimensions', then each draw's."""
    before = evidence.intact["amplitude"][evidence.rows].sum(0)
    scores = {"real": [evidence.scores["dims"].take(evidence.rows)], **evidence.draws["dims"]}
    by_kind, parts = {"real": shares[:1], "dims": shares[1:]}, []
    for kind, draws in scores.items():
        for number, draw in enumerate(draws):
            share = by_kind[kind][number].numpy() if kind in by_kind else math.nan
            kept = (draw["amplitude"].sum(0) / before).numpy()
            parts.append(
                pd.DataFrame({"period": periods, "control": kind, "draw": number, "share": share, "kept": kept})
            )
    return pd.concat(parts, ignore_index=True)


def _control_columns(measures: pd.DataFrame) -> dict[str, float]:
    """From one period's measures."""
    real, dims, push = (measures[measures["control"] == kind] for kind in ("real", "dims", "push"))
    columns = {"control_kept": dims["kept"].mean(), "push_control_kept": push["kept"].mean()}
    for name in _MEASURES:
        columns |= {f"control_{name}_min": dims[name].min(), f"control_{name}_max": dims[name].max()}
    p_values = [p_value(-real["kept"].item(), (-draws["kept"]).tolist(), _ROUNDING) for draws in (dims, push)]
    return columns | {"share_p_value": p_value(real["share"].item(), dims["share"].tolist()), "p_value": max(p_values)}
