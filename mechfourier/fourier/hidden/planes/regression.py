"""The regressions behind fitted planes, layer by layer and in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Point, Positions
from mechfourier.core.errors import InputError
from mechfourier.core.stats import LEVEL, p_value, ratio_interval
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.hidden.planes.quantities import Quantity
from mechfourier.fourier.hidden.planes.result import READABLE
from mechfourier.fourier.hidden.waves import (
    Sums,
    Waves,
    centred,
    reader_of,
    writer_of,
)
from mechfourier.interventions.controls import Draws

_MOST_KEPT = 1500  # The states of any further problems are only added to sums, so that memory stays flat.
_MOST_SCORED = 500
_MOST_BYTES = 4 * 2**30


class States:
    """The states of a bounded sample of the problems, and sums over the rest."""

    def __init__(
        self, dataset: ProblemSet, points: Sequence[Point], position: Positions, known: list[int], held_out: list[int]
    ) -> None:
        self._dataset, self._points, self._position = dataset, points, position
        self.known_rows, self.further_known = known[:_MOST_KEPT], known[_MOST_KEPT:]
        self.scored_rows, self.further_held_out = held_out[:_MOST_SCORED], held_out[_MOST_SCORED:]
        self._check_memory()
        sample = dataset.take(self.known_rows + self.scored_rows)
        kept = sample.total(lambda batch: Tally(rows=self._read(batch)), "Planes", positions=position).rows
        self.known = {point: kept[point][: len(self.known_rows)] for point in points}
        self.scored = {point: kept[point][len(self.known_rows) :] for point in points}

    def sums(self, rows: list[int], targets: Sequence["Target"]) -> dict[Point, Sums]:
        if not rows:
            return {}

        def work(batch: PromptBatch) -> Tally:
            columns, tally = _columns(targets, [rows[row] for row in batch.rows]), Tally()
            for point, states in self._read(batch).items():
                tally.sums |= {(point, name): value for name, value in vars(Sums.of(states, columns)).items()}
            return tally

        sums = self._dataset.take(rows).total(work, "Planes", positions=self._position).sums
        return {point: Sums(*(sums[point, field.name] for field in fields(Sums))) for point in self._points}

    def _read(self, batch: PromptBatch) -> dict[Point, Tensor]:
        return {point: x.flatten(1) for point, x in batch.run(points=self._points, logits=False).states.items()}

    def _check_memory(self) -> None:
        backend, first = self._dataset.backend, self._points[0]
        width = backend.units(first) if first.site == "neuron" else backend.d_model
        needed = 8 * width**2 * len(self._points)
        if (self.further_known or self.further_held_out) and needed > _MOST_BYTES:
            raise InputError(
                f"Sums over so many problems would take {needed / 2**30:.0f} GB for these {len(self._points)} layers. "
                f"Give fewer layers=, or at most {_MOST_KEPT:,} problems."
            )


@dataclass(frozen=True)
class LayerFit:
    writer: Float[Tensor, "wave width"]
    reader: Float[Tensor, "width wave"]
    readings: Float[Tensor, "held_out wave"]
    shuffled_r2: Float[Tensor, "draw period"]


class Target:
    """One quantity's waves, and the same for each shuffle of its values."""

    def __init__(self, quantity: Quantity, waves: Waves, draws: Draws) -> None:
        self.quantity, self.waves, size = quantity, waves, len(quantity.values)
        self._orders = [torch.arange(size), *draws.each("shuffles", lambda rng: torch.randperm(size, generator=rng))]
        self._features = waves(quantity.values)
        self.size = len(self._orders) * self._features.shape[1]

    def at(self, rows: list[int]) -> Float[Tensor, "row draw wave"]:
        """The real waves come first."""
        return torch.stack([self._features[order[rows]] for order in self._orders], dim=1)

    def fit(self, predicted: Tensor, rows: list[int], covariation: Tensor, ridge: Tensor) -> LayerFit:
        """From this target's own columns of the held-out predictions and of the regression on all problems."""
        actual, count = self.at(rows).transpose(0, 1), self._features.shape[1]
        predicted = predicted.unflatten(1, (len(actual), count)).transpose(0, 1)
        writer = writer_of(self._features, covariation[:, :count])
        shuffled_r2 = self.waves.r2(actual[1:], predicted[1:])
        return LayerFit(writer, reader_of(writer, ridge[:, :count]), predicted[0].float(), shuffled_r2)

    def fields(self, fits: list[LayerFit], layers: Sequence[int], scored: list[int]) -> dict[str, Any]:
        waves, actual = self.waves, self._features[scored]
        variances = waves.by_period(centred(actual).square())
        best_shuffled = torch.stack([fit.shuffled_r2 for fit in fits]).amax(0)
        rows, drawn = [], []
        for layer, fit in zip(layers, fits, strict=True):
            errors = waves.by_period((actual - fit.readings).square())
            for place, period in enumerate(waves.periods):
                r2 = low = high = math.nan
                if variances[:, place].sum() > 1e-6:
                    r2, high, low = (1 - share for share in ratio_interval(errors[:, place], variances[:, place]))
                shuffled, p = fit.shuffled_r2[:, place], p_value(r2, best_shuffled[:, place].tolist())
                is_readable = r2 >= READABLE and not p > LEVEL
                rows.append((layer, period, r2, low, min(high, 1.0), float(shuffled.mean()), p, is_readable))
                drawn += [(layer, period, number, value) for number, value in enumerate(shuffled.tolist())]
        columns = ["layer", "period", "r2", "r2_low", "r2_high", "control_r2", "p_value", "readable"]
        return {
            "table": pd.DataFrame(rows, columns=columns).astype({"layer": int, "period": float, "readable": bool}),
            "draws": pd.DataFrame(drawn, columns=["layer", "period", "draw", "r2"]),
            "of": self.quantity.name,
            "periods": waves.periods,
            "whole": waves.whole,
            "writers": torch.stack([fit.writer for fit in fits]),
            "readers": torch.stack([fit.reader for fit in fits]),
            "wave_mean": self._features.mean(0),
            "values": self.quantity.values[scored],
            "readings": torch.stack([fit.readings for fit in fits]),
        }


def _columns(targets: Sequence[Target], rows: list[int]) -> Float[Tensor, "row target"]:
    return torch.cat([target.at(rows).flatten(1) for target in targets], dim=1)


def fit_layers(states: States, targets: Sequence[Target]) -> Iterator[tuple[Tensor, list[LayerFit]]]:
    """Layer by layer, the mean state and each target's fit. One regression serves all targets and their shuffles."""
    further_known = states.sums(states.further_known, targets)
    further_held_out = states.sums(states.further_held_out, targets)
    known_columns, scored_columns = _columns(targets, states.known_rows), _columns(targets, states.scored_rows)
    sizes = [target.size for target in targets]
    for point, scored in states.scored.items():
        known = Sums.of(states.known[point], known_columns)
        if further_known:
            known += further_known[point]
        predicted = (scored.double() - known.mean) @ known.ridge() + known.target_mean
        every = known + Sums.of(scored, scored_columns)
        if further_held_out:
            every += further_held_out[point]
        parts = (matrix.split(sizes, dim=1) for matrix in (predicted, every.covariation, every.ridge()))
        yield (
            every.mean,
            [
                target.fit(own, states.scored_rows, covariation, ridge)
                for target, own, covariation, ridge in zip(targets, *parts, strict=True)
            ],
        )
