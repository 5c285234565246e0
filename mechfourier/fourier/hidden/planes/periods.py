"""Each period's plane turned alone: where it becomes used, and whether the periods act apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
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
    output_waves,
    p_value_of,
    share_columns,
    unit_of,
)
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import centred, listing, named, with_frequencies
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import wave_names

_APART = 0.8


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PeriodEffects(Result):
    """For each `period` and `layer`: what turning that one plane does to the logits and to the prediction.

    The other periods go on pointing at the old answer, so a plane can be used and yet not move the prediction.
    `followed` is therefore measured on the logits' own wave of that period.

    Attributes:
        draws: Every random push, each after its real condition on the same problems. Its `effect` is `followed`.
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
        used = best[best["followed"] >= USED]
        starts = listing(f"{names[row.period]} from layer {row.layer}" for row in used.itertuples())
        sentences = [f"Turned alone, the logits follow at least halfway for: {starts or 'none'}."]
        if len(unused := best[~(best["followed"] >= USED)]):
            rest = listing(f"{names[row.period]} (at most {row.followed:.0%})" for row in unused.itertuples())
            sentences.append(f"They do not for: {rest}.")
        tested = self.table[self.table["p_value"].notna()]
        sentences.append(verdict({f"{names[r.period]} in layer {r.layer}": r.p_value for r in tested.itertuples()}))
        alone = self.table.groupby("period")["moved_alone"].max().dropna()
        if len(alone):
            plural = "frequencies" if "frequency" in self.table else "periods"
            finding = "act apart" if (alone >= _APART).all() else "do not all act apart"
            shares = listing(f"{share:.0%} for {names[period]}" for period, share in alone.items())
            sentences.append(f"The {plural} {finding}: one remainder moves and the others stay in at most {shares}.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """Each period in the first layer where the logits follow it halfway, or else where they follow it most."""
        merit = self.table["followed"].clip(upper=USED)
        return self.table.loc[merit.fillna(-math.inf).groupby(self.table["period"]).idxmax()]

    def figure(self) -> Figure:
        return plots.periods_by_layer(self.table, title=f"Turning one plane of {self.provenance['subject']}")


class _Turn(NamedTuple):
    period: float
    layer: int


def period_effects(
    model: Any,
    planes: Planes,
    problems: Problems,
    *,
    shift: int | None = None,
    layers: Indices | None = None,
    controls: int = DRAWS,
    numbers: Numbers = None,
    seed: int = 0,
) -> PeriodEffects:
    """Turn each period's plane alone, in one layer at a time. The answer is taken to move as the number does.

    Args:
        model: The model in which the planes were fitted.
        planes: What `fit_planes` returned.
        problems: Problems that the planes were not fitted on, at the same digit.
        shift: How far to move the number. By default, one step of the digit that is asked for.
        layers: The layers to test, each with controls. By default they are chosen as in `plane_effects`.
        controls: How many random pushes each turn is ranked among.
        numbers: The number space whose logits are read.
        seed: Fixes the controls.
    """
    draws, experiment = Draws(controls, seed), Experiment(backend_of(model), planes, problems, layers, numbers)
    shift = unit_of(planes) if shift is None else shift
    check_count("shift", shift, 1, 2**53)
    ids, basis = output_waves(planes, experiment.dataset.spelling)
    periods = [period for period in planes.periods if 1e-9 < shift / period % 1 < 1 - 1e-9]
    if not periods:
        raise InputError(f"shift={shift} is a whole turn of periods {named(planes.periods)}. Choose another.")

    def observe(_batch: Any, logits: Tensor) -> dict[str, Any]:
        own = logits[:, ids].cpu()
        return {"logits": own - own.mean(1, keepdim=True)}

    turns = [_Turn(period, layer) for period in periods for layer in experiment.layers]
    edits = {turn: planes.steer(shift, layers=turn.layer, periods=turn.period) for turn in turns}
    scores = experiment.survey(edits, observe)
    intact = scores[INTACT]["logits"].double()
    waves = {period: _LogitWave(planes, period, shift, basis, intact) for period in periods}

    def surveyed(period: float, layer: int, rows: Sequence[int]) -> float:
        return waves[period].followed(scores[_Turn(period, layer)].take(rows), rows)

    def effect(turn: Any, own: Scores, dataset: Dataset) -> float:
        return waves[turn.period].followed(own, dataset.origin)

    chosen = [_Turn(own, layer) for own in periods for layer in experiment.controlled_layers(partial(surveyed, own))]
    evidence = experiment.against_controls({turn: edits[turn] for turn in chosen}, draws, effect, observe)
    r2 = planes.table.set_index(["period", "layer"])["r2"]
    shifted = torch.tensor(problems.answers, dtype=torch.float64) + shift
    rows = [
        {**turn._asdict(), "r2": r2[turn.period, turn.layer]}
        | waves[turn.period].columns(scores[turn])
        | _control_columns(evidence, turn)
        | _remainder_columns(experiment, planes, turn.period, shifted, scores[turn]["predicted"])
        for turn in turns
    ]
    facts = {"of": planes.of, "subject": planes._subject, "shift": shift, "controls": controls, "seed": seed}
    return PeriodEffects(
        table=with_frequencies(pd.DataFrame(rows), planes.circle),
        draws=pd.DataFrame() if evidence is None else evidence.draws_table(_Turn._asdict),
        provenance=provenance(**experiment.dataset.facts(), **facts),
        notes=experiment.notes(scores[INTACT], evidence),
    )


class _LogitWave:
    """One period's wave in the numbers' logits, and how those would change if it turned with the plane."""

    def __init__(
        self, planes: Planes, period: float, shift: int, basis: Tensor, intact: Float[Tensor, "row number"]
    ) -> None:
        columns = planes._waves.columns([period])
        self._intact, self._basis = intact, basis[:, columns]
        self._analysis = torch.linalg.pinv(self._basis, atol=1e-6)
        turn = planes._waves.turn(shift, [period])[columns][:, columns]
        coefficients = centred(intact @ self._analysis.T)  # A wave that all problems share is not from the plane.
        self._predicted = (coefficients @ turn - coefficients) @ self._basis.T

    def followed(self, scores: Scores, rows: Sequence[int]) -> float:
        change, predicted = scores["logits"] - self._intact[list(rows)], self._predicted[list(rows)]
        return float((change * predicted).sum() / predicted.square().sum())

    def columns(self, scores: Scores) -> dict[str, float]:
        change, predicted = scores["logits"] - self._intact, self._predicted
        if not predicted.any():
            return {"followed": math.nan, "own_share": math.nan}
        own = change @ self._analysis.T @ self._basis.T
        followed = ratio_columns("followed", (change * predicted).sum(1), predicted.square().sum(1))
        return followed | {"own_share": float(own.square().sum() / change.square().sum())}


def _control_columns(evidence: Evidence | None, turn: _Turn) -> dict[str, float]:
    pushed = pd.Series(dtype=float)
    if evidence is not None:
        pushed = pd.Series(
            [evidence.effect(turn, own, evidence.subset) for own in draws_of(evidence, turn)], dtype=float
        )
    return {"control_followed": pushed.mean(), "p_value": p_value_of(evidence, turn)}


def _remainder_columns(
    experiment: Experiment, planes: Planes, period: float, shifted: Tensor, predicted: Tensor
) -> dict[str, float]:
    """`moved_alone` is NaN where no remainder is independent of this period's, as for 10 beside 2 and 5."""
    modulus, independent = experiment.modulus([period]), experiment.modulus(planes.periods)
    while (common := math.gcd(independent, modulus)) > 1:
        independent //= common
    expected = experiment.expected(shifted, modulus)
    counts, moved = ~expected.isnan(), (predicted - expected) % modulus == 0
    stayed = (predicted - experiment.targets) % independent == 0
    alone = share_columns("moved_alone", moved & stayed, counts & (independent > 1))
    return share_columns("moved", moved, counts) | alone
