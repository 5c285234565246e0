"""Where a number's planes become readable, and where the model starts to use them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import FOUND, NOT_FOUND, UNDECIDED, UNTESTED, untested, verdict_sentences
from mechfourier.data import Problems
from mechfourier.fourier.arguments import bounded
from mechfourier.fourier.hidden.planes.experiment import USED, Change, Experiment, rows_of, unit_of
from mechfourier.fourier.hidden.planes.quantities import numbered, one_for_each
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import named
from mechfourier.fourier.turning import Turn, pooled_verdict, turn_columns, weigh_turns
from mechfourier.plots import planes as plots
from mechfourier.study import INTACT, Numbers

_LABELS = dict.fromkeys(["quantity", "layer", "shift"])
_SHIFTS = (1, 3, 5)
_MOST_SHIFTS = 100
_IF_IT_MOVES = {
    FOUND: "used",
    NOT_FOUND: "moves, as controls do",
    UNDECIDED: "moves, too few draws",
    UNTESTED: "moves, no controls",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PlaneEffects(Result):
    """For each `quantity` and `layer`: how readable its planes are, and what turning and removing them does.

    The `verdict` is "used" where turning moves at least half the predictions as it should, and beats its controls.
    Only some layers get controls; in the others, the same effect is "moves, no controls".

    Attributes:
        by_shift: The row of a `Sweep` for each shift alone.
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
        "control_accuracy": ("share", "The mean accuracy under the harder of the removal's controls."),
        "removal_p_value": ("p_value", "How often that control raises the loss as much."),
        "removal_verdict": ("verdict", "Whether the removal costs more than its controls do."),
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
        facts, sentences = self.provenance, []
        for quantity, own in self.table.groupby("quantity", sort=False):
            subject = facts["subject"] if quantity == facts["of"] else f"the decoy ({quantity})"
            sentences.append(f"The planes of {subject} are {_finding(own)}.")
            if len(tested := own[own["removal_verdict"] != UNTESTED]):
                row = tested.loc[tested["accuracy"].idxmin()]
                left = f"{row.accuracy:.0%} are right, against {facts['accuracy']:.0%} with them"
                sentences.append(f"Without them in layer {row.layer}, {left}.")
                of_turns = {text: verdict for verdict, text in _IF_IT_MOVES.items()}.get(row.verdict, NOT_FOUND)
                of_turns = FOUND if row.q_value <= LEVEL else of_turns  # Also where under half of them move.
                sentences.append(verdict_sentences({"turning there": of_turns, "the removal": row.removal_verdict}))
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The reading, the turns and the removal, each beside its control."""
        hidden = ("damage", "accuracy_change", "control_accuracy_m", "readable", "problems", "stayed", "draws")
        return self.table[[name for name in self.table if not name.startswith(hidden) and name != "control"]]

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
        return f"{reading}. Turning them moves at most {most:.1%} of the predictions by the shift"
    first = moving.iloc[0]
    effect = f"Turning them moves {first.moved:.0%} of the predictions by the shift in layer {first.layer}"
    if len(before := own[own["layer"] < first.layer]):
        effect += f", and at most {before['moved'].max():.0%} before it"
    return f"{reading}. {effect}"


def plane_effects(
    model: Any,
    planes: Planes,
    problems: Problems,
    *,
    shifts: Indices | None = None,
    layers: Indices | None = None,
    answers_after: Callable[[int], Sequence[int]] | None = None,
    controls: int | None = None,
    numbers: Numbers = None,
    seed: int = 0,
) -> PlaneEffects:
    """Turn and remove fitted planes, and those of their decoy, in one layer at a time.

    A prediction has moved if it has the remainder that the shift predicts, modulo what the periods decide together:
    for periods 2, 5 and 10, that is its last digit.

    Args:
        model: The model in which the planes were fitted.
        planes: What `fit_planes` returned.
        problems: Problems at the same digit. A hundred are enough. Any that the planes were fitted on are left out.
        shifts: How far to move the number. By default 1, 3 and 5 steps of the digit that is asked for.
        layers: The layers to test, each with controls. By default, up to 16 from just before the first readable one;
            then only the first in which turning clearly works gets controls, on other problems than chose it.
        answers_after: Given a shift, each problem's answer if the number had moved by it. By default the answer moves
            by the shift, which suits the answer itself and the operands of a sum.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the controls.
    """
    problems = numbered(model, problems, numbers)
    experiment, answers = Experiment(model, planes, problems, layers, controls, numbers=numbers, seed=seed), {}
    usual = [shift * unit_of(planes) for shift in _SHIFTS]
    for shift in usual if shifts is None else bounded("shifts", shifts, _MOST_SHIFTS):
        moved = [answer + shift for answer in problems.answers] if answers_after is None else answers_after(shift)
        answers[shift] = one_for_each(problems, moved, "answers_after")
    subjects, changes = [own for own in (planes, planes.decoy) if own is not None], dict[Change, Any]()
    for own in subjects:
        modulus = experiment.modulus(own.periods)
        expected = {shift: experiment.expected(answer, modulus) for shift, answer in answers.items()}
        for layer in experiment.layers:
            changes[Change(own.of, layer, None)] = own.remove(layers=layer)
            for shift in (shift for shift in answers if expected[shift][experiment.study.examples].isfinite().any()):
                changes[Change(own.of, layer, shift)] = Turn(own.steer(shift, layers=layer), expected[shift], modulus)
    turns = [name for name in changes if name.shift is not None]
    if not (tried := list(dict.fromkeys(name.shift for name in turns if name.subject == planes.of))):
        raise InputError(
            f"Turning periods {named(planes.periods)} by {list(answers)} predicts no change that these problems could "
            "show. Choose other shifts= or other periods."
        )

    surveyed, tested = experiment.run(weigh_turns, changes, "moved")
    rows = rows_of(surveyed, tested)

    def row_of(own: Planes, layer: int) -> dict[str, Any]:
        fit, removal = own.table[own.table["layer"] == layer], rows[Change(own.of, layer, None)]
        names = [name for name in turns if name[:2] == (own.of, layer)]
        row = {"quantity": own.of, "layer": layer, "readable": bool(fit["readable"].any()), "r2": fit["r2"].max()}
        row |= turn_columns(surveyed, names)
        row |= pooled_verdict(tested, names) if set(names) & set(tested.scores) else untested()
        row |= {name: removal[name] for name in removal if name.startswith(("accuracy", "damage", "control_accuracy"))}
        return row | {f"removal_{name}": removal[name] for name in ("p_value", "verdict")} | {"verdict": _verdict(row)}

    by_shift = pd.DataFrame(dict(zip(_LABELS, name, strict=True)) | rows[name] for name in turns)
    facts: dict[str, Any] = {"of": planes.of, "subject": planes._subject, "periods": planes.periods, "shifts": tried}
    facts |= {"modulus": experiment.modulus(planes.periods), "accuracy": rows[INTACT]["accuracy"], "controls": controls}
    return PlaneEffects(
        table=pd.DataFrame(row_of(own, layer) for own in subjects for layer in experiment.layers),
        by_shift=by_shift.drop(columns="condition"),
        draws=tested.draws(_LABELS).astype({"shift": float}),
        provenance=experiment.study.provenance(**facts),
        notes=experiment.notes,
    )


def _verdict(row: dict[str, Any]) -> str:
    if math.isnan(row["moved"]):
        return "not tested"
    if row["moved"] < USED:
        return "readable, not used" if row["readable"] else "not readable"
    return _IF_IT_MOVES[row["verdict"]]
