"""Turning some waves by several shifts, beside controls, and counting the answers that move."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Edit, Point
from mechfourier.core.stats import interval_columns, p_value, rate_interval
from mechfourier.engine.answers import ProblemSet
from mechfourier.evaluation.evidence import Evidence, Trial, weigh
from mechfourier.fourier.filters.choice import other_components
from mechfourier.fourier.filters.maps import turning
from mechfourier.fourier.space import Frequencies, NumberSpace
from mechfourier.interventions.controls import Controls, Draws, pushes
from mechfourier.interventions.directions import Applied

Points = tuple[Point, ...]
_PREFIXES = {"components": "control", "push": "push_control"}


def shifted(space: NumberSpace, problems: ProblemSet, shift: int, wraps: bool) -> Float[Tensor, " problem"]:
    """Where each answer should move to, or NaN if that is outside the number space."""
    places = torch.tensor(problems.targets, dtype=torch.float64) - space.start + shift
    if wraps:
        places %= space.size
    return torch.where((places >= 0) & (places < space.size), places + space.start, torch.nan)


@dataclass(frozen=True)
class Turns:
    """The scores of steering one place by each shift.

    Attributes:
        targets: For each shift, where each answer should move to. Under 0 are the answers themselves.
    """

    evidence: Evidence
    points: Points
    targets: dict[int, Tensor]

    def share_at(self, predicted: Tensor, shift: int) -> float:
        """The share of these predictions that are at the shifted answer."""
        return float((predicted == self.targets[shift]).sum() / self.targets[shift].isfinite().sum())

    def columns(self, shifts: Sequence[int]) -> dict[str, float]:
        """`moved` and `stayed` over these shifts. The interval takes problems, not shifts, as independent."""
        predicted, targets = self._predicted(shifts), self._targets(shifts)
        inside = targets.isfinite()
        counted = inside.any(0)
        moved = rate_interval((predicted == targets).sum(0).double()[counted], inside.sum(0)[counted])
        stayed = ((predicted == self.targets[0]) & inside).sum() / inside.sum().double()
        return {"problems": int(counted.sum()), **interval_columns("moved", *moved), "stayed": float(stayed)}

    def shares(self, shifts: Sequence[int]) -> dict[str, list[float]]:
        """On the draws' problems: the share that moves under the "real" turn, and under each draw of each control."""
        rows = self.evidence.rows
        targets, own = self._targets(shifts)[:, rows], [self.evidence.draws[self.points, shift] for shift in shifts]
        predictions = {"real": [self._predicted(shifts)[:, rows]]}
        for kind in own[0]:
            by_draw = zip(*(controls[kind] for controls in own), strict=True)
            predictions[kind] = [torch.stack([scores["predicted"] for scores in draw]) for draw in by_draw]
        return {
            kind: [float((predicted == targets).sum() / targets.isfinite().sum().double()) for predicted in draws]
            for kind, draws in predictions.items()
        }

    def control_columns(self, shifts: Sequence[int]) -> dict[str, float]:
        """Each control's mean, range and p-value over these shifts; then the largest p-value."""
        shares, columns, p_values = self.shares(shifts), dict[str, float](), []
        for kind, prefix in _PREFIXES.items():
            drawn, stem = pd.Series(shares.get(kind, []), dtype=float), f"{prefix}_moved"
            p_values.append(p_value(shares["real"][0], drawn.tolist()))
            columns |= {stem: drawn.mean(), f"{stem}_min": drawn.min(), f"{stem}_max": drawn.max()}
            columns[f"{prefix}_p_value"] = p_values[-1]
        return columns | {"p_value": max((p for p in p_values if not math.isnan(p)), default=math.nan)}

    def draws_table(self, layer: int | None) -> pd.DataFrame:
        rows = [
            (layer, shift, kind, number, share)
            for (_, shift), controls in self.evidence.draws.items()
            if controls
            for kind, shares in self.shares([shift]).items()
            for number, share in enumerate(shares)
        ]
        return pd.DataFrame(rows, columns=["layer", "shift", "control", "draw", "moved"]).astype({"layer": "Int64"})

    def _predicted(self, shifts: Sequence[int]) -> Float[Tensor, "shift problem"]:
        return torch.stack([self.evidence.scores[self.points, shift]["predicted"] for shift in shifts])

    def _targets(self, shifts: Sequence[int]) -> Float[Tensor, "shift problem"]:
        return torch.stack([self.targets[shift] for shift in shifts])


class Turner:
    """Steers any place by each of some shifts. A draw turns the same random components for every shift."""

    def __init__(
        self,
        space: NumberSpace,
        frequencies: Frequencies,
        shifts: list[int],
        wraps: bool,
        means: Mapping[Point, Tensor] | None,
        draws: Draws,
    ) -> None:
        self.shifts, self._space, self._wraps, self._draws = shifts, space, wraps, draws
        groups = [frequencies, *other_components(space, frequencies, len(frequencies), draws)]
        self._functions = {
            shift: [Applied(turning(space, group, shift, None), means) for group in groups] for shift in shifts
        }

    def surveyed(self, problems: ProblemSet, places: list[Points]) -> dict[Points, Turns]:
        """Several places, with no controls."""
        trials = {
            (points, shift): Trial([Edit(points, functions[0], "last")])
            for points in places
            for shift, functions in self._functions.items()
        }
        evidence, targets = weigh(problems, trials, "Steering by layer"), self._targets(problems)
        return {points: Turns(evidence, points, targets) for points in places}

    def tested(self, problems: ProblemSet, points: Points, control_examples: int | None) -> Turns:
        """One place, beside its controls."""
        trials = {}
        for shift, functions in self._functions.items():
            real, *random = (Edit(points, function, "last") for function in functions)
            controls: Controls = {"components": random, "push": pushes(real, self._draws)}
            trials[points, shift] = Trial([real], {kind: [[draw] for draw in own] for kind, own in controls.items()})
        evidence = weigh(problems, trials, "Steering", control_examples=control_examples)
        return Turns(evidence, points, self._targets(problems))

    def _targets(self, problems: ProblemSet) -> dict[int, Tensor]:
        return {shift: shifted(self._space, problems, shift, self._wraps) for shift in (0, *self.shifts)}
