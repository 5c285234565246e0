"""Whether turning the waves moves the answer as they predict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, Sites, as_sites, edits_in
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.tables import concatenated, shown
from mechfourier.core.verdicts import listed, verdict_sentences
from mechfourier.data import Problems
from mechfourier.fourier.arguments import bounded
from mechfourier.fourier.filters.bands import steer
from mechfourier.fourier.filters.choice import choose_waves
from mechfourier.fourier.filters.maps import angles_of
from mechfourier.fourier.readout.final import final_logits
from mechfourier.fourier.space import Frequencies, NumberSpace, Periods, wave_name
from mechfourier.fourier.turning import Turn, turn_columns, weigh_turns
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.plots.theme import SITE_NAMES
from mechfourier.study import CONTROL_EXAMPLES, Evidence, Numbers, Study

_MOST_SHIFTS = 1000
_MOST_SURVEYED = 128
_LABELS = {"layer": None, "shift": 0}
_MOVED = "predictions at answer + shift"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SteeringTest(Result):
    """For each `shift`: how often the prediction `moved` to the answer plus the shift, and how often it `stayed`.

    The controls turn as many random other components, or push as far in a random direction. `offline` turns the waves
    in the final logits, with no model. Steering the last residual, as `table` does by default, can hardly do otherwise:
    `best_layer` is what puts the model itself to the test. Targets outside the number space are left out, unless it is
    a circle.

    Attributes:
        by_layer: The same over all shifts, for each layer alone, on a part of the problems.
        best_layer: The table again for the best of those that is not the last residual, on the other problems.
        draws: Every draw of every control, each after its real condition on the same problems. Those with a `layer`
            are the best layer's.
    """

    title = "Steering"
    glossary: ClassVar = {
        "shift": ("label", "By how many numbers the waves were turned."),
        "moved": ("share", "How often the prediction became the answer plus the shift."),
        "stayed": ("share", "How often it stayed at the answer."),
        "offline": ("share", "How often it moved when the waves were turned in the final logits, with no model."),
        "control_moved": ("share", "How often it moved under the control that comes closest."),
    }

    by_layer: pd.DataFrame = field(default_factory=pd.DataFrame)
    best_layer: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        periods = self.provenance["periods"]
        waves = wave_name(self.provenance, periods[0]) if len(periods) == 1 else f"{len(periods)} waves"
        place = self.provenance["points"]
        if not self.provenance.get("last_residual"):
            sentences = [f"Turning {waves} in {_place_name(place)} {_outcome(self.table)}"]
            return " ".join(sentences + self._held_out("them"))
        ceiling = (
            f"In the last residual {_moved(self.table):.1%} move, which is a ceiling and no test: turning waves there "
            "is nearly turning the logits themselves."
        )
        return " ".join([*(self._held_out(waves) or [f"No earlier layer was tested with {waves}."]), ceiling])

    def _held_out(self, waves: str) -> list[str]:
        if self.best_layer.empty:
            return []
        layer = self.best_layer["layer"].iloc[0]
        return [f"Turning {waves} in layer {layer} alone, which other problems chose, {_outcome(self.best_layer)}"]

    def _leading(self) -> tuple[pd.DataFrame, pd.DataFrame, str]:
        """The table of the main test, its draws, and where it steers."""
        if self.provenance.get("last_residual") and len(self.best_layer):
            return self.best_layer, self.draws.dropna(subset="layer"), f"layer {self.best_layer['layer'].iloc[0]}"
        return self.table, self.draws[self.draws["layer"].isna()], _place_name(self.provenance["points"])

    def overview(self) -> pd.DataFrame:
        """`best_layer` if `table` is of the last residual, and otherwise `table`."""
        names = ["layer", "shift", "problems", "moved", "stayed", "offline", "control", "control_moved"]
        return shown(self._leading()[0], [*names, "q_value", "verdict"])

    def figure(self) -> Figure:
        """Each shift of the overview, in front of its controls' draws."""
        *tables, place = self._leading()
        real, draws = (table.assign(name=table["shift"].map("shift {:+}".format)) for table in tables)
        return beside_draws(real, draws, "name", "moved", label=_MOVED, title=f"Steering at {place}", percent=True)

    def figures(self) -> list[Figure]:
        return [self.figure()] if self.by_layer.empty else [self.figure(), self.layer_figure()]

    def layer_figure(self) -> Figure:
        """How many answers move, and how many stay, when one layer alone is steered."""
        if self.by_layer.empty:
            raise InputError("This result holds no steering by layer.")
        names, title = {"moved": "moved as predicted", "stayed": "stayed"}, "Steering one layer at a time"
        return charts.lines(self.by_layer, "layer", names, "answers", percent=True, title=title)


def _moved(table: pd.DataFrame) -> float:
    return (table["moved"] * table["problems"]).sum() / table["problems"].sum()


def _outcome(table: pd.DataFrame) -> str:
    """How many answers move over all the shifts, and for which shifts that beats the controls."""
    verdicts = {f"shift {row.shift:+}": row.verdict for row in table.itertuples()}
    if len(table) > 1 and table["verdict"].nunique() == 1:
        verdicts = {"the shifts": table["verdict"].iloc[0]}
    return f"moves {_moved(table):.1%} of the answers as predicted. {verdict_sentences(verdicts)}"


def _place_name(points: list[list[Any]]) -> str:
    sites, layers = (list(dict.fromkeys(values)) for values in zip(*points, strict=True))
    where = f"layer {layers[0]}" if len(layers) == 1 else f"{len(layers)} layers"
    return f"the {listed(SITE_NAMES[site] for site in sites)} of {where}"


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
    controls: int | None = None,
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
        sites: "resid", or one or both of "attn" and "mlp".
        layers: `by_layer` steers each of these alone. The table steers the last one's residual, or the modules of all.
            By default they are all the layers.
        keep_mean: Turn only the deviation from the intact model's mean on these problems.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems are set aside.
    """
    study, sites = Study(model, problems, numbers, seed=seed), as_sites(sites)
    space, layers = NumberSpace(study), study.parts.layers(layers)
    options = {"controls": controls, "control_examples": control_examples}
    wraps = space.spelling.circular or (problems.digit is not None and space.size == 10)
    targets = {shift: _shifted(space, study.answers, shift, wraps) for shift in bounded("shifts", shifts, _MOST_SHIFTS)}
    choice = choose_waves(study, space, periods, components, validation)
    study = choice.study
    if not (usable := [shift for shift, own in targets.items() if own[study.examples].isfinite().any()]):
        raise InputError(f"shifts={list(targets)} take every answer out of the number space. Choose smaller ones.")

    with study.bare():
        means = keep_mean and Study(model, keep_mean, space.spelling).mean(sites=sites, layers=layers)

    def turns(layer: int | None) -> dict[Any, Turn]:
        """In one layer, or with None at the table's place."""
        at = layer if layer is not None else max(layers) if "resid" in sites else layers
        turn = partial(steer, periods=choice.facts["periods"], sites=sites, layers=at, keep_mean=means)
        return {(layer, shift): Turn(turn(shift)._within(space), targets[shift]) for shift in usable}

    together = weigh_turns(study, turns(None), label="Steering", **options)
    logits, offline = final_logits(study, space), []
    for shift in usable:
        expected = targets[shift][study.examples]
        hits = _turned_offline(space, logits, choice.frequencies, shift) == expected
        offline.append(float(hits.sum() / expected.isfinite().sum()))
    by_layer, best = _by_layer(study, turns, layers, options, skip_last="resid" in sites)
    points = edits_in(study.bind(turns(None)[None, usable[0]].steering))[0].points
    facts = {"points": points, "last_residual": study.parts.last_residual in points, "keep_mean": keep_mean}
    return SteeringTest(
        table=_table(together).drop(columns="layer").assign(offline=offline),
        by_layer=by_layer,
        best_layer=_table(*best) if best else pd.DataFrame(),
        draws=concatenated(*(own.draws(_LABELS) for own in (together, *best))).astype({"layer": "Int64"}),
        provenance=provenance(**together.provenance | choice.facts | facts),
        notes=choice.notes + together.notes,
    )


def _turned_offline(space: NumberSpace, logits: Tensor, frequencies: Frequencies, shift: int) -> Tensor:
    """The top number once these waves are moved in the logits themselves."""
    parts = torch.einsum("pn,wcn->pwc", logits.double(), space.fit(frequencies))
    coefficients = torch.view_as_complex(parts.contiguous())
    change = coefficients * (torch.exp(1j * angles_of(space, frequencies, shift)) - 1)
    turned = logits + torch.einsum("pwc,wcn->pn", torch.view_as_real(change), space.waves(frequencies))
    return turned.argmax(1) + space.start


def _shifted(space: NumberSpace, answers: list[int], shift: int, wraps: bool) -> Tensor:
    """Where each answer should move to, or NaN if that is outside the number space."""
    places = space.places(answers)[0].double() + shift
    if wraps:
        places %= space.size
    return torch.where((places >= 0) & (places < space.size), places + space.start, torch.nan)


def _by_layer(
    study: Study,
    turns: Callable[[int], dict[Any, Turn]],
    layers: Sequence[int],
    options: dict[str, Any],
    *,
    skip_last: bool,
) -> tuple[pd.DataFrame, list[Evidence]]:
    """Each layer alone on some problems; and the best one, unless it is the last residual, on the others."""
    if len(set(map(tuple, study.token_ids))) < 2:
        return pd.DataFrame(), []
    choosing, testing = study.split()
    every = {name: turn for layer in layers for name, turn in turns(layer).items()}
    survey = weigh_turns(choosing.at_most(_MOST_SURVEYED), every, controls=0, label="Steering by layer")
    table = pd.DataFrame([{"layer": layer, **turn_columns(survey, turns(layer))} for layer in layers])
    candidates = table[~(skip_last & (table["layer"] == study.parts.n_layers - 1))].dropna(subset="moved")
    if candidates.empty:
        return table, []
    best = int(candidates.sort_values(["moved", "layer"])["layer"].iloc[-1])
    return table, [weigh_turns(testing.at_most(options["control_examples"]), turns(best), label="Steering", **options)]


def _table(evidence: Evidence) -> pd.DataFrame:
    """A row for each shift: what moved, and then the evidence table's controls and verdict."""
    table = evidence.table(_LABELS)[1:].reset_index(drop=True)
    moved = pd.DataFrame(turn_columns(evidence, [name]) for name in list(evidence.scores)[1:])
    return table[list(_LABELS)].astype({"layer": "Int64"}).join([moved, table.loc[:, "control":]])
