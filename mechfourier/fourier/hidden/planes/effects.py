"""Where a number's planes become readable, and where the model starts to use them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import LEVEL
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.scoring import INTACT, Scores
from mechfourier.evaluation.evidence import Evidence
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.hidden.planes.experiment import (
    USED,
    Experiment,
    draws_of,
    p_value_of,
    share_columns,
    unit_of,
)
from mechfourier.fourier.hidden.planes.quantities import one_for_each
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import named
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import backend_of
from mechfourier.plots import planes as plots

_SHIFTS = (1, 3, 5)
_MOST_SHIFTS = 100


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PlaneEffects(Result):
    """For each `quantity` and `layer`: how readable its planes are, and what turning and removing them does.

    The `verdict` is "used" where turning moves at least half the predictions as it should, and beats its controls.
    Only some layers get controls; in the others, the same effect is "moves, no controls".

    Attributes:
        by_shift: The share `moved` for each shift alone.
        draws: Every draw of every control, each after its real condition on the same problems.
    """

    title = "Turning and removing the planes"
    glossary: ClassVar = {
        "quantity": ("label", "The number whose planes are changed."),
        "verdict": ("verdict", "Whether the planes can be read, and whether turning them moves the prediction."),
        "readable": ("label", "Whether any of the planes can be read in this layer."),
        "r2": ("number", "The held-out R² of the period that is read best."),
        "moved": ("share", "How often turning the planes moves the prediction by the shift."),
        "changed": ("share", "How often turning them changes the prediction in any way."),
        "control_moved": ("share", "How often a random push of the same length moves it by the shift."),
        "p_value": ("p_value", "How often a push moves as many, at the shift where that is most often."),
        "accuracy": ("share", "The accuracy with the planes removed."),
        "control_accuracy": ("share", "The mean accuracy under the removal's controls: random directions, and pushes."),
        "removal_p_value": ("p_value", "How often the harder of those controls raises the loss as much."),
    }

    by_shift: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def used_from(self) -> int | None:
        """The first layer in which the real quantity's planes are used, or None."""
        real = self.table[self.table["quantity"] == self.provenance["of"]]
        used = real["layer"][real["verdict"] == "used"]
        return int(used.min()) if len(used) else None

    def summary(self) -> str:
        sentences, p_values = [], {}
        for quantity, own in self.table.groupby("quantity", sort=False):
            is_real = quantity == self.provenance["of"]
            subject = self.provenance["subject"] if is_real else f"the decoy ({quantity})"
            sentences.append(f"The planes of {subject} are {_finding(own)}.")
            for row in own[own["removal_p_value"].notna()].itertuples():
                place = f"in layer {row.layer}" if is_real else f"the decoy in layer {row.layer}"
                p_values[f"turning {place}"] = row.p_value
                p_values[f"removal {place}, which leaves {row.accuracy:.0%}"] = row.removal_p_value
        return " ".join([*sentences, verdict(p_values), f"Intact, {self.provenance['accuracy']:.0%} are right."])

    def overview(self) -> pd.DataFrame:
        """The table without the paired changes, and without `readable`, which the verdict covers."""
        return self.table[
            [name for name in self.table if not name.startswith(("damage", "accuracy_change", "readable"))]
        ]

    def figure(self) -> Figure:
        title = f"Reading, turning and removing the planes of {self.provenance['subject']}"
        return plots.effects_by_layer(self.table, self.draws, self.provenance["accuracy"], title=title)


def _finding(own: pd.DataFrame) -> str:
    readable, moving = own[own["readable"]], own[own["moved"] >= USED]
    reading = f"readable from layer {readable['layer'].min()}" if len(readable) else "not readable"
    if own["moved"].isna().all():
        return f"{reading}, and no shift could test them"
    if moving.empty:
        most = own["moved"].max()
        return f"{reading}, and not used: turning them moves at most {most:.0%} of the predictions by the shift"
    first = moving.iloc[0]
    effect = f"Turning them moves {first.moved:.0%} of the predictions by the shift in layer {first.layer}"
    if len(before := own[own["layer"] < first.layer]):
        effect += f", and at most {before['moved'].max():.0%} before it"
    return f"{reading}. {effect}"


class _Test(NamedTuple):
    """One intervention: a turn by `shift`, or with None the removal."""

    quantity: str
    layer: int
    shift: int | None


def plane_effects(
    model: Any,
    planes: Planes,
    problems: Problems,
    *,
    shifts: Indices | None = None,
    layers: Indices | None = None,
    answers_after: Callable[[int], Sequence[int]] | None = None,
    controls: int = DRAWS,
    numbers: Numbers = None,
    seed: int = 0,
) -> PlaneEffects:
    """Turn and remove fitted planes, and those of their decoy, in one layer at a time.

    A prediction has moved if it has the remainder that the shift predicts, modulo what the periods decide together:
    for periods 2, 5 and 10, that is its last digit.

    Args:
        model: The model in which the planes were fitted.
        planes: What `fit_planes` returned.
        problems: Problems that the planes were not fitted on, at the same digit. A hundred are enough.
        shifts: How far to move the number. By default 1, 3 and 5 steps of the digit that is asked for.
        layers: The layers to test, each with controls. By default, up to 16 from just before the first readable one;
            then only the first in which turning works gets controls, on other problems than chose it.
        answers_after: Given a shift, each problem's answer if the number had moved by it. By default the answer moves
            by the shift, which suits the answer itself and the operands of a sum.
        controls: How many draws each control gets.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the controls.
    """
    draws, experiment = Draws(controls, seed), Experiment(backend_of(model), planes, problems, layers, numbers)
    answers = {}
    for shift in _checked_shifts(planes, shifts):
        moved = [answer + shift for answer in problems.answers] if answers_after is None else answers_after(shift)
        answers[shift] = one_for_each(problems, moved, "answers_after")
    subjects = {own.of: _Subject(experiment, own, answers) for own in (planes, planes.decoy) if own is not None}
    real = subjects[planes.of]
    if not real.expected:
        raise InputError(
            f"Turning periods {named(planes.periods)} by {list(answers)} predicts no change that these problems could "
            "show. Choose other shifts= or other periods."
        )

    edits = {test: edit for subject in subjects.values() for test, edit in subject.edits(experiment.layers).items()}
    scores, controlled = experiment.survey(edits), dict[Any, Any]()
    for subject in subjects.values():
        chosen = experiment.controlled_layers(partial(subject.moved_share, scores))
        if subject is not real:  # A decoy that does nothing has nothing to prove.
            chosen = [layer for layer in chosen if subject.moved_share(scores, layer, experiment.ranked) >= USED]
        controlled |= subject.edits(chosen)

    def effect(test: Any, own: Scores, dataset: Dataset) -> float:
        if test.shift is None:
            return own.mean_loss
        hits, trials = subjects[test.quantity].moved(own, test.shift, dataset.origin)
        return float(hits.sum() / trials.sum())

    evidence = experiment.against_controls(controlled, draws, effect)
    rows = [subject.row(layer, scores, evidence) for subject in subjects.values() for layer in experiment.layers]
    by_shift = [
        test._asdict()
        | share_columns("moved", *subjects[test.quantity].moved(scores[test], test.shift))
        | {"p_value": p_value_of(evidence, test)}
        for test in edits
        if test.shift is not None
    ]
    facts: dict[str, Any] = {
        "of": planes.of,
        "subject": planes._subject,
        "periods": planes.periods,
        "shifts": list(real.expected),
    }
    facts |= {"modulus": real.modulus, "accuracy": scores[INTACT].accuracy, "controls": controls, "seed": seed}
    return PlaneEffects(
        table=pd.DataFrame(rows),
        by_shift=pd.DataFrame(by_shift),
        draws=pd.DataFrame() if evidence is None else evidence.draws_table(_Test._asdict).astype({"shift": float}),
        provenance=provenance(**experiment.dataset.facts(), **facts),
        notes=experiment.notes(scores[INTACT], evidence),
    )


def _checked_shifts(planes: Planes, given: Indices | None) -> Sequence[int]:
    if given is None:
        return [shift * unit_of(planes) for shift in _SHIFTS]
    shifts = as_indices("shifts", given, negative=True)
    if not 1 <= len(shifts) <= _MOST_SHIFTS:
        raise InputError(f"shifts= must list from 1 to {_MOST_SHIFTS} shifts.")
    return shifts


class _Subject:
    """One quantity's planes, and what each shift of it predicts. Shifts that could show nothing are left out."""

    def __init__(self, experiment: Experiment, planes: Planes, answers: dict[int, Tensor]) -> None:
        self._planes, self._experiment, self.modulus = planes, experiment, experiment.modulus(planes.periods)
        expected = {shift: experiment.expected(own, self.modulus) for shift, own in answers.items()}
        self.expected = {shift: own for shift, own in expected.items() if not own.isnan().all()}

    def edits(self, layers: Sequence[int]) -> dict[_Test, Intervention]:
        planes, edits = self._planes, {}
        for layer in layers:
            edits[_Test(planes.of, layer, None)] = planes.remove(layers=layer)
            edits |= {_Test(planes.of, layer, shift): planes.steer(shift, layers=layer) for shift in self.expected}
        return edits

    def moved(self, scores: Scores, shift: int, rows: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """For each of the rows that were scored: whether it moved as predicted, and whether it counts."""
        expected = self.expected[shift] if rows is None else self.expected[shift][list(rows)]
        return (scores["predicted"] - expected) % self.modulus == 0, ~expected.isnan()

    def moved_share(self, scores: dict[Any, Scores], layer: int, rows: Sequence[int]) -> float:
        hits, trials = self._pooled(scores, layer)[:, list(rows)]
        return float(hits.sum() / trials.sum())

    def row(self, layer: int, scores: dict[Any, Scores], evidence: Evidence | None) -> dict[str, Any]:
        name, intact = self._planes.of, scores[INTACT]
        fit = self._planes.table[self._planes.table["layer"] == layer]
        removal, turns = _Test(name, layer, None), [_Test(name, layer, shift) for shift in self.expected]
        moved = share_columns("moved", *self._pooled(scores, layer))
        p = _largest([p_value_of(evidence, test) for test in turns])
        before = intact["predicted"].nan_to_num(math.inf)
        changed = [(scores[test]["predicted"].nan_to_num(math.inf) != before).double().mean() for test in turns]
        pushed = [
            hits.sum() / trials.sum()
            for shift in self.expected
            for draw in draws_of(evidence, _Test(name, layer, shift))
            for hits, trials in [self.moved(draw, shift, self._experiment.ranked)]
        ]
        is_readable = bool(fit["readable"].any())
        return {
            "quantity": name,
            "layer": layer,
            "verdict": _verdict(is_readable, moved["moved"], p),
            "readable": is_readable,
            "r2": fit["r2"].max(),
            **moved,
            "changed": _mean(changed),
            "control_moved": _mean(pushed),
            "p_value": p,
            **scores[removal].accuracy_columns(),
            **scores[removal].change_columns(intact),
            "control_accuracy": _mean([draw.accuracy for draw in draws_of(evidence, removal)]),
            "removal_p_value": p_value_of(evidence, removal),
        }

    def _pooled(self, scores: dict[Any, Scores], layer: int) -> Tensor:
        """Each problem's hits and trials over all shifts, as two rows."""
        total = torch.zeros(2, len(self._experiment.targets))
        for shift in self.expected:
            total += torch.stack(self.moved(scores[_Test(self._planes.of, layer, shift)], shift))
        return total


def _verdict(is_readable: bool, moved: float, p_value: float) -> str:
    if math.isnan(moved):
        return "not tested"
    if moved < USED:
        return "readable, not used" if is_readable else "not readable"
    if math.isnan(p_value):
        return "moves, no controls"
    return "used" if p_value <= LEVEL else "moves, as controls do"


def _mean(values: Sequence[Any]) -> float:
    return float(pd.Series(map(float, values), dtype=float).mean())


def _largest(values: Sequence[float]) -> float:
    return float(pd.Series(values, dtype=float).max())
