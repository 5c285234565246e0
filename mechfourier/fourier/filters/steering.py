"""Whether turning the waves moves the answer as they predict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, Sites, as_indices, as_sites
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import LEVEL
from mechfourier.data.problems import MAX_ANSWER, Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.states import mean_states
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, check_control_examples, evenly_spaced
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.filters import columns
from mechfourier.fourier.filters.choice import choose_waves, notes_in
from mechfourier.fourier.filters.filter import steering_points
from mechfourier.fourier.filters.maps import angles_of
from mechfourier.fourier.filters.turns import Turner, Turns, shifted
from mechfourier.fourier.readout.final import final_logits
from mechfourier.fourier.space import Frequencies, NumberSpace, Periods, wave_name
from mechfourier.fourier.splits import set_aside
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import suspended
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws

_MAX_SHIFTS = 1000
_MOST_SURVEYED = 128
_MOVED = "predictions at answer + shift"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SteeringTest(Result):
    """For each `shift`: how often the prediction `moved` to the answer plus the shift, and how often it `stayed`.

    `control_moved` turns as many random other components instead, and `push_control_moved` pushes as far in a random
    direction. `offline` turns the waves in the final logits, with no model: steering the last residual can hardly do
    otherwise, so only the earlier layers put the model itself to the test. Targets outside the number space are
    left out, unless it is a circle.

    Attributes:
        by_layer: The same over all shifts, for each layer alone, on a part of the problems. The best layer that is
            not the last residual is scored again on others (`held_out_moved`), beside its controls.
        draws: Every draw of every control, each after its real condition on the same problems. Those with a `layer`
            are the best layer's.
        p_value: That of all shifts together, for the control that comes closest.
    """

    title = "Steering"
    glossary: ClassVar = {
        "shift": ("label", "By how many numbers the waves were turned."),
        "moved": ("share", "How often the prediction became the answer plus the shift."),
        "stayed": ("share", "How often it stayed at the answer."),
        "offline": ("share", "How often it moved when the waves were turned in the final logits, with no model."),
        "control_moved": ("share", "How often it moved when as many random components were turned."),
        "push_control_moved": ("share", "How often it moved under a random push of the same length."),
        "p_value": ("p_value", "How often a draw moves as many answers, for the control that comes closest."),
    }

    by_layer: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    p_value: float = math.nan

    def summary(self) -> str:
        periods = self.provenance["periods"]
        waves = wave_name(self.provenance, periods[0]) if len(periods) == 1 else f"{len(periods)} waves"
        moved = (self.table["moved"] * self.table["problems"]).sum() / self.table["problems"].sum()
        opening = f"Turning {waves} moves {moved:.1%} of the answers as predicted"
        if "offline" not in self.table:
            return f"{opening}, against {self.table['control_moved'].mean():.1%} for random components."
        offline = (self.table["offline"] * self.table["problems"]).sum() / self.table["problems"].sum()
        findings = {_place_name(self.provenance["points"]): self.p_value}
        if "held_out_moved" in self.by_layer:
            best = self.by_layer.dropna(subset="held_out_moved")
            for row in best.itertuples():
                findings[f"layer {row.layer} alone, which moves {row.held_out_moved:.1%}"] = row.p_value
        sentences = [f"{opening}, and turning the logits offline {offline:.1%}.", verdict(findings)]
        if self.p_value <= LEVEL and (failed := self.table["shift"][self.table["p_value"] > LEVEL].tolist()):
            sentences.append(f"By themselves, {len(failed)} shifts do not beat them, such as {failed[0]:+}.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        names = ["shift", "problems", "moved", "stayed", "offline", "control_moved", "push_control_moved", "p_value"]
        return columns.shown(self.table, names)

    def figure(self) -> Figure:
        """Each shift, in front of its controls' draws."""
        if self.draws.empty:
            names = {"moved": "chosen periods", "control_moved": "random components"}
            table = charts.series(self.table, names, "moved").dropna(subset="moved")
            labels = {"moved": _MOVED}
            return charts.chart(
                "bar", table, "shift", "moved", color="series", labels=labels, percent=True, title=self.title
            )
        real, draws = (
            table.assign(name=table["shift"].map("shift {:+}".format))
            for table in (self.table, self.draws[self.draws["layer"].isna()])
        )
        title = f"Steering at {_place_name(self.provenance['points'])}"
        return beside_draws(real, draws, "name", "moved", label=_MOVED, title=title, percent=True)

    def figures(self) -> list[Figure]:
        return [self.figure()] if self.by_layer.empty else [self.figure(), self.layer_figure()]

    def layer_figure(self) -> Figure:
        """How many answers move, and how many stay, when one layer alone is steered."""
        if self.by_layer.empty:
            raise InputError("This result holds no steering by layer.")
        table = charts.series(self.by_layer, {"moved": "moved as predicted", "stayed": "stayed"}, "answers")
        title = "Steering one layer at a time"
        return charts.chart("line", table, "layer", "answers", color="series", percent=True, title=title)


def _place_name(points: list[list[Any]]) -> str:
    sites, layers = (list(dict.fromkeys(values)) for values in zip(*points, strict=True))
    return " and ".join(sites) + (f" {layers[0]}" if len(layers) == 1 else f" in {len(layers)} layers")


def steering_test(
    model: Any,
    problems: Problems,
    *,
    shifts: Sequence[int] = (-10, -3, -1, 1, 2, 5, 10, 50),
    periods: Periods | None = None,
    components: Indices | None = None,
    validation: Problems | None = None,
    sites: Sites = "resid",
    layers: Indices | None = None,
    keep_mean: Problems | None = None,
    numbers: Numbers = None,
    controls: int = DRAWS,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> SteeringTest:
    """How often `steer` moves the answer by each shift, and in which layers it does.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        shifts: How far to move the answer. On a circle of numbers, and at one digit, the target wraps around.
        periods: The periods to turn together, on the bins or between them. By default, those that track the answer.
        components: Waves to turn by index, which for a modular model is their frequency.
        validation: Other problems, on which the default periods are chosen. Without them, a part of `problems` is
            set aside for that, and is not scored.
        sites: One or several of "attn", "mlp" and "resid".
        layers: The table steers these together, and `by_layer` each alone. By default `by_layer` has every layer, and
            the table steers the last residual, or the modules of all layers.
        keep_mean: Turn only the deviation from the intact model's mean on these problems.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each of the two controls gets.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems are set aside.
    """
    backend, sites, draws = backend_of(model), as_sites(sites), Draws(controls, seed)
    check_control_examples(control_examples)
    space, shifts = NumberSpace(backend, numbers, problems=problems), _checked_shifts(shifts)
    points, means = steering_points(backend, sites, max(backend.layers(layers)) if "resid" in sites else layers), None
    choice = choose_waves(backend, space, problems, periods, components, validation, seed)
    wraps = space.spelling.circular or (problems.digit is not None and space.size == 10)
    usable = [shift for shift in shifts if shifted(space, choice.problems, shift, wraps).isfinite().any()]
    if not usable:
        raise InputError(f"shifts={list(shifts)} take every answer out of the number space. Choose smaller ones.")
    if keep_mean is not None:
        with suspended(backend):
            means = mean_states(ProblemSet(backend, keep_mean, space.spelling), backend.points(sites, layers))
    turner = Turner(space, choice.frequencies, usable, wraps, means, draws)
    together = turner.tested(choice.problems, points, control_examples)
    logits, rows = final_logits(space, choice.problems), []
    for shift in usable:
        offline = _turned_offline(space, logits, choice.frequencies, shift)
        row = {"shift": shift, **together.columns([shift]), "offline": together.share_at(offline, shift)}
        rows.append(row | together.control_columns([shift]))
    by_layer, best = _by_layer(backend, turner, choice.problems, sites, layers, control_examples, seed)
    drawn = [together.draws_table(None), *(turns.draws_table(layer) for layer, turns in best.items())]
    made = provenance(
        **choice.facts(space),
        points=points,
        keep_mean=keep_mean,
        controls=controls,
        control_examples=len(together.evidence.rows),
        seed=seed,
    )
    return SteeringTest(
        table=pd.DataFrame(rows),
        by_layer=by_layer,
        draws=pd.concat(drawn, ignore_index=True).astype({"layer": "Int64"}),
        p_value=together.control_columns(usable)["p_value"],
        provenance=made,
        notes=choice.notes + notes_in(space, choice.problems, together.evidence.intact) + together.evidence.notes(),
    )


def _checked_shifts(given: Sequence[int]) -> tuple[int, ...]:
    shifts = as_indices("shifts", given, negative=True)
    if not 1 <= len(shifts) <= _MAX_SHIFTS:
        raise InputError(f"shifts= holds {len(shifts):,} values, but takes from 1 to {_MAX_SHIFTS:,}.")
    check_count("shifts", max(map(abs, shifts)), 0, MAX_ANSWER)
    return shifts


def _turned_offline(space: NumberSpace, logits: Tensor, frequencies: Frequencies, shift: int) -> Tensor:
    """The top number once these waves are moved in the logits themselves."""
    parts = torch.einsum("pn,wcn->pwc", logits.double(), space.fit(frequencies))
    coefficients = torch.view_as_complex(parts.contiguous())
    change = coefficients * (torch.exp(1j * angles_of(space, frequencies, shift)) - 1)
    turned = logits + torch.einsum("pwc,wcn->pn", torch.view_as_real(change), space.waves(frequencies))
    return turned.argmax(1) + space.start


def _by_layer(
    backend: Backend,
    turner: Turner,
    problems: ProblemSet,
    sites: tuple[str, ...],
    layers: Indices | None,
    control_examples: int | None,
    seed: int,
) -> tuple[pd.DataFrame, dict[int, Turns]]:
    """Each layer alone on some problems; and the best one, unless it is the last residual, on the others."""
    aside, rest = set_aside(len(problems), seed)
    if not aside:
        return pd.DataFrame(), {}
    places = {layer: backend.points(sites, layer) for layer in backend.layers(layers)}
    surveyed = problems.take([aside[row] for row in evenly_spaced(len(aside), _MOST_SURVEYED)])
    survey = turner.surveyed(surveyed, list(places.values()))
    rows = {layer: {"layer": layer, **survey[points].columns(turner.shifts)} for layer, points in places.items()}
    candidates = [layer for layer, points in places.items() if backend.last_residual not in points]
    if not candidates or not rows[candidates[0]]["problems"]:
        return pd.DataFrame(rows.values()), {}
    best = max(candidates, key=lambda layer: (rows[layer]["moved"], layer))
    others = problems.take([rest[row] for row in evenly_spaced(len(rest), control_examples)])
    turns = turner.tested(others, places[best], None)
    held_out = {f"held_out_{name}": value for name, value in turns.columns(turner.shifts).items() if "moved" in name}
    rows[best] |= held_out | turns.control_columns(turner.shifts)
    return pd.DataFrame(rows.values()), {best: turns}
