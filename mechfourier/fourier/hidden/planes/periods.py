"""Each period's plane turned alone: where it becomes used, and whether the periods act apart."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.core.stats import rate_columns
from mechfourier.core.verdicts import VERDICT_COLUMNS, listed, verdict_sentences
from mechfourier.data import Problems
from mechfourier.fourier.hidden.planes.experiment import USED, Change, Experiment, output_waves, rows_of, unit_of
from mechfourier.fourier.hidden.planes.quantities import numbered
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import centred, named, with_frequencies
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import PLURALS, axis_name, wave_names
from mechfourier.study import INTACT, Numbers, Scores, Study

_APART = 0.8
_COLUMNS = ["followed", "followed_low", "followed_high", "control_followed", *VERDICT_COLUMNS]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PeriodEffects(Result):
    """For each `period` and `layer`: what turning that one plane does to the logits and to the prediction.

    The other periods go on pointing at the old answer, so a plane can be used and yet not move the prediction.
    `followed` is therefore measured on the logits' own wave of that period.

    Attributes:
        draws: Every random push, each after its real condition on the same problems.
    """

    title = "Turning one period at a time"
    glossary: ClassVar = {
        "r2": ("number", "The share of the period's waves that is read on held-out problems."),
        "followed": ("share", "How much of the turn shows in the logits' wave of the same period."),
        "control_followed": ("share", "How much of it a random push of the same length gives."),
        "own_share": ("share", "How much of the change in the numbers' logits is at this period."),
        "moved": ("share", "How often the prediction's remainder for this period moves by the shift."),
        "moved_alone": ("share", "How often it moves while the remainders that are independent of it stay."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best, names = self.overview(), wave_names(self.table)
        sentences, is_used = [], best["followed"] >= USED
        for layer, own in best[is_used].groupby("layer"):
            sentences.append(f"From layer {layer}, the logits follow a turn of {listed(own['period'].map(names))}.")
        if len(unused := best[~is_used]):
            rest = listed(unused["period"].map(names))
            sentences.append(f"The logits follow at most {unused['followed'].max():.0%} of a turn of {rest}.")
        verdicts = {f"{names[row.period]} in layer {row.layer}": row.verdict for row in self.table.itertuples()}
        sentences.append(verdict_sentences(verdicts, beats="random pushes"))
        if len(alone := self.table.groupby("period")["moved_alone"].max().dropna()):
            finding = "act apart" if alone.min() >= _APART else "do not all act apart"
            sentences.append(
                f"The {PLURALS[axis_name(self.table)]} {finding}. Turning {names[alone.idxmin()]} should move the "
                f"answer's remainder for that wave and keep the others, and it does so in {alone.min():.0%} of the "
                "problems."
            )
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """Each period in the first layer where the logits follow it halfway, or else where they follow it most."""
        merit = self.table["followed"].clip(upper=USED)
        return self.table.loc[merit.fillna(-math.inf).groupby(self.table["period"]).idxmax()]

    def figure(self) -> Figure:
        return plots.periods_by_layer(self.table, title=f"Turning one plane of {self.provenance['subject']}")


def period_effects(
    model: Any,
    planes: Planes,
    problems: Problems,
    *,
    shift: int | None = None,
    layers: Indices | None = None,
    controls: int | None = None,
    numbers: Numbers = None,
    seed: int = 0,
) -> PeriodEffects:
    """Turn each period's plane alone, in one layer at a time. The answer is taken to move as the number does.

    Args:
        model: The model in which the planes were fitted.
        planes: What `fit_planes` returned.
        problems: Problems at the same digit. Any that the planes were fitted on are left out.
        shift: How far to move the number. By default, one step of the digit that is asked for.
        layers: The layers to test, each with controls. By default they are chosen as in `plane_effects`.
        controls: How many random pushes each turn is ranked among. By default they come in rounds.
        numbers: The number space whose logits are read.
        seed: Fixes the controls.
    """
    problems = numbered(model, problems, numbers)
    experiment = Experiment(model, planes, problems, layers, controls, numbers=numbers, seed=seed)
    shift = unit_of(planes) if shift is None else shift
    check_count("shift", shift, 1, 2**53)
    ids, basis = output_waves(planes, experiment.study.numbers)
    periods = [period for period in planes.periods if 1e-9 < shift / period % 1 < 1 - 1e-9]
    if not periods:
        raise InputError(f"shift={shift} is a whole turn of periods {named(planes.periods)}. Choose another.")

    def derive(name: Any, scores: Scores, intact: Scores) -> dict[str, Tensor]:
        """Each problem counts by the square of the change that a turn of the logits' own wave would make."""
        if name == INTACT:
            return {}
        own = planes._waves.columns([name.subject])
        analysis, turn = torch.linalg.pinv(basis[:, own], atol=1e-6), planes._waves.turn(shift, periods)[own][:, own]
        coefficients = centred(intact["logits"] @ analysis.T)  # A wave that all problems share is not from the plane.
        change, predicted = scores["logits"] - intact["logits"], (coefficients @ turn - coefficients) @ basis[:, own].T
        weights = predicted.square().sum(1)
        parts = {"own": (change @ analysis.T @ basis[:, own].T).square().sum(1), "all": change.square().sum(1)}
        return {"followed": (change * predicted).sum(1), "count": weights, "loss": scores.loss * weights, **parts}

    observe = {"logits": lambda logits, _: logits[:, ids] - logits[:, ids].mean(1, keepdim=True)}
    weigh = partial(Study.weigh, observe=observe, derive=derive, measure="followed", direction="rise", label="Turning")
    turns = [Change(period, layer, shift) for period in periods for layer in experiment.layers]
    changes = {turn: planes.steer(shift, layers=turn.layer, periods=turn.subject) for turn in turns}
    surveyed, tested = experiment.run(weigh, changes, "followed")
    rows, r2 = rows_of(surveyed, tested), planes.table.set_index(["period", "layer"])["r2"]
    shifted = torch.tensor(problems.answers, dtype=torch.float64) + shift
    table = pd.DataFrame(
        {"period": turn.subject, "layer": turn.layer, "r2": r2[turn[:2]]}
        | {name: rows[turn][name] for name in _COLUMNS}
        | _more_columns(experiment, planes, turn.subject, shifted, surveyed.scores[turn])
        for turn in turns
    )
    return PeriodEffects(
        table=with_frequencies(table, planes.circle),
        draws=tested.draws(dict.fromkeys(["period", "layer", "shift"])),
        provenance=experiment.study.provenance(of=planes.of, subject=planes._subject, shift=shift, controls=controls),
        notes=experiment.notes,
    )


def _more_columns(
    experiment: Experiment, planes: Planes, period: float, shifted: Tensor, scores: Scores
) -> dict[str, float]:
    """`moved_alone` is NaN where no remainder is independent of this period's, as for 10 beside 2 and 5."""
    modulus, independent = experiment.modulus([period]), experiment.modulus(planes.periods)
    while (common := math.gcd(independent, modulus)) > 1:
        independent //= common
    expected = experiment.expected(shifted, modulus)[experiment.study.examples]
    counts, moved = ~expected.isnan(), (scores["predicted"] - expected) % modulus == 0
    stayed = (scores["predicted"] - scores["answer"]) % independent == 0
    return (
        {"own_share": float(scores["own"].sum() / scores["all"].sum()) if scores.count.any() else math.nan}
        | rate_columns("moved", moved[counts])
        | rate_columns("moved_alone", (moved & stayed)[counts & (independent > 1)])
    )
