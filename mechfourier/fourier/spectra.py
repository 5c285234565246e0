"""Results that are spectra, and the running sums that they are made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Complex, Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.tables import table_of
from mechfourier.core.verdicts import listed
from mechfourier.fourier.modular.measures import KEY_SHARE
from mechfourier.fourier.peaks import find_peaks
from mechfourier.fourier.significance import (
    alignment_test,
    background_test,
    excess,
    readout_p_values,
    tracking_p_values,
)
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.transform import periods_of, phases, transform
from mechfourier.plots.spectra import PLURALS, axis_name

_MOST_NAMED = 10
_LEAST_MOVING = 0.25
"""This share of a peak's amplitude must move with the answer. A large constant with a small ripple is no peak."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Spectra(Result):
    """Spectra, one after another in `table`, with a row for each component.

    For a model without a tokenizer, the table also gives each component as a `frequency` round the circle of residues,
    with its `share` of that spectrum's power.

    Attributes:
        cycle: The longest period.
        power: Each coefficient's mean square.
        coherence: How each coefficient goes with the next, which places a period between two bins.
        readout_rows: `F @ W_U`, for the null. None where `table` has p-values from another test.
    """

    keys: ClassVar[tuple[str, ...]]

    cycle: int
    power: Float[Tensor, "spectrum component"]
    coherence: Float[Tensor, "spectrum component"]
    readout_rows: Float[Tensor, "component 2 width"] | None = None

    @property
    def by_frequency(self) -> bool:
        """Whether the numbers are a circle of residues, whose waves go by their frequency."""
        return "frequency" in self.table

    def peaks(self, *, level: float = 0.05) -> pd.DataFrame:
        """One row for each peak, strongest first.

        A peak stands out from its null and, where the spectra come from problems, moves with their answers.
        `p_value` is the larger of those two tests', corrected for every component of every spectrum here. `period` is
        estimated where a wave lies between bins, and `component` is its nearest bin. The peak is harmonic number
        `harmonic` of `base_period`.

        Args:
            level: The largest p-value that counts as a peak. Under the null, the chance of any row at all is at most
                this.
        """
        if not 0 < level < 1:
            raise InputError(f"level={level!r} must lie between 0 and 1.")
        observed = torch.tensor(self.table["excess"].to_numpy()).reshape(self.power.shape)
        if self.readout_rows is None:
            p_values = self.table["p_value"].to_numpy().reshape(self.power.shape)
        else:
            p_values = readout_p_values(observed, self.readout_rows).numpy()
        if "tracking" in self.table:
            p_values = np.maximum(p_values, self._tracking_p_values(tests=(p_values <= level).sum()))
        arrays = zip(p_values <= level, observed.numpy(), self.power.numpy(), self.coherence.numpy(), strict=True)
        found = {
            spectrum * self.power.shape[1] + peak.component - 1: peak
            for spectrum, parts in enumerate(arrays)
            for peak in find_peaks(*parts, self.cycle)
        }
        table = self.table.assign(p_value=p_values.ravel()).iloc[list(found)]
        for name, kind in (("period", float), ("base_period", float), ("harmonic", int)):
            table[name] = np.array([getattr(peak, name) for peak in found.values()], dtype=kind)
        wave = ["frequency", "share"] if self.by_frequency else ["period"]
        first = [*self.keys, *wave, "magnitude", "excess", "p_value", "base_period", "harmonic", "component"]
        table = table[first + [name for name in table if name not in first]]
        return table.sort_values("excess", ascending=False, kind="stable").reset_index(drop=True)

    def _tracking_p_values(self, tests: int) -> np.ndarray:
        constant, varying, tracking = torch.tensor(self.table[["constant", "varying", "tracking"]].to_numpy()).T
        problems = self.provenance["examples"] - self.provenance.get("outside", 0)
        by_chance = (tests * tracking_p_values(tracking, problems)).clamp(max=1)
        moves = tracking * varying >= _LEAST_MOVING * torch.hypot(constant, varying)
        return by_chance.where(moves, 1).reshape(self.power.shape).numpy()

    def overview(self) -> pd.DataFrame:
        """Each peak component where it is strongest."""
        return self._shown(self.peaks().drop_duplicates("component"))

    def _shown(self, peaks: pd.DataFrame) -> pd.DataFrame:
        """Round a circle every frequency is a multiple of any other, so harmonics say nothing there."""
        return peaks.drop(columns=["base_period", "harmonic"]) if self.by_frequency else peaks

    def _peak_sentence(self) -> str:
        best = self.peaks().drop_duplicates("component") if self.by_frequency else self.overview()
        if best.empty:
            if "tracking" not in self.table:
                return "No wave stands out from its background."
            if self.table["tracking"].isna().all() and self.table["constant"].any():
                return "A peak has to move with the answer, and these answers do not vary enough to show one."
            return "No wave both stands out from its background and moves with the answer."
        plural = PLURALS[column := axis_name(self.table)]
        waves, top = [f"{wave:.4g}" for wave in best[column]], best.iloc[0]
        if len(best) == 1:
            return f"One wave stands out: {column} {waves[0]}, at {top.excess:.1f} times its background."
        sentence = (
            f"The waves that stand out have the {plural} {listed(waves, _MOST_NAMED)}. The strongest, {waves[0]}, is "
            f"{top.excess:.1f} times its background."
        )
        if len(best) == self.power.shape[1]:
            sentence += " That is every wave, so it shows where the answer is, and not that waves compute it."
        return sentence


def power_sentence(spectrum: pd.DataFrame, whose: str) -> str:
    """Where one spectrum over residues has its power.

    A modular model's readout learns the frequencies that its layers write, so its strongest need not be peaks over it.
    """
    strong = spectrum[spectrum["share"] > KEY_SHARE].sort_values("share", ascending=False)
    if strong.empty:
        return f"No frequency has over {KEY_SHARE:.0%} of {whose} power."
    named = [f"{row.frequency} ({row.share:.0%})" for row in strong.itertuples()]
    return f"Over {KEY_SHARE:.0%} of {whose} power is in frequencies {listed(named, _MOST_NAMED)}."


def sums_of(coefficients: Complex[Tensor, "row spectrum component"]) -> dict[str, Tensor]:
    """What a batch of coefficients adds to the running sums behind a `Spectra`."""
    real, imaginary = coefficients.real, coefficients.imag
    power = real.square() + imaginary.square()
    together = real[..., 1:] * real[..., :-1] + imaginary[..., 1:] * imaginary[..., :-1]
    return {
        "count": torch.tensor(len(coefficients)),
        "amplitude": power.sqrt().sum(0),
        "power": power.sum(0),
        "coherence": torch.nn.functional.pad(together.sum(0), (0, 1)),
    }


def sums_with_answers(
    coefficients: Complex[Tensor, "row spectrum component"],
    vectors: Callable[[], Float[Tensor, "row spectrum width"]],
    answers: Tensor,
    space: NumberSpace,
) -> dict[str, Tensor]:
    """The same, and how the coefficients go with the answers that lie inside the transform's window.

    The test of a short space also needs that of the `vectors` themselves.
    """
    places, inside = space.places(answers)
    turns = phases(places[inside].double(), space.cycle)
    chosen = (coefficients if inside.all() else coefficients[inside.to(coefficients.device)]).cpu()
    # The varying part can be a small difference of large sums, so only deviations are summed in single precision.
    centre = coefficients[0].cpu()
    deviations = chosen - centre
    parts = torch.view_as_real(deviations).flatten(1)
    squares = parts.square().sum(0).view(*centre.shape, 2).sum(-1)
    moved, centre = deviations.sum(0).to(torch.complex128), centre.to(torch.complex128)
    sums = sums_of(coefficients)
    if space.is_short:
        own = vectors().cpu()[inside].to(torch.complex128)
        sums |= {"vector": own.sum(0)[:, None], "turned_vector": torch.einsum("rsw,rk->skw", own, turns)}
    return sums | {
        "inside": inside.sum(),
        "sum": moved + len(chosen) * centre,
        "square": squares + 2 * (centre.conj() * moved).real + len(chosen) * centre.abs().square(),
        "turn": turns.sum(0),
        "turned": deviations.mul_(turns[:, None].to(deviations)).sum(0) + centre * turns.sum(0),
    }


def _tracking_columns(sums: dict[str, Tensor], periods: Tensor) -> dict[str, Tensor]:
    mean, square, turn, turned = (sums[name] / sums["inside"] for name in ("sum", "square", "turn", "turned"))
    varying = (square - mean.abs().square()).clamp(min=0).sqrt()
    covariance, answers_vary = turned - mean * turn, (1 - turn.abs().square()).clamp(min=0).sqrt()
    defined = (varying > 1e-5 * square.sqrt()) & (answers_vary > 1e-5)
    return {
        "constant": mean.abs(),
        "varying": varying,
        "tracking": torch.where(defined, covariance.abs() / (varying * answers_vary), torch.nan),
        "crest_offset": torch.where(defined, -covariance.angle() / (2 * torch.pi) * periods, torch.nan),
    }


def _fields(
    labels: pd.DataFrame, columns: dict[str, Tensor], power: Tensor, coherence: Tensor, cycle: int, residues: bool
) -> dict[str, Any]:
    periods = periods_of(cycle)
    waves = {"component": torch.arange(1, len(periods) + 1), "period": periods}
    if residues:
        waves = {"frequency": waves["component"], **waves}
        columns = {"share": (power / power.sum(-1, keepdim=True)).nan_to_num(), **columns}
        coherence = torch.zeros_like(coherence)  # No wave round a circle lies between two bins.
    values = table_of(**{name: own.expand_as(power).flatten() for name, own in (waves | columns).items()})
    table = pd.concat([labels.loc[labels.index.repeat(len(periods))].reset_index(drop=True), values], axis=1)
    return {"table": table, "cycle": cycle, "power": power, "coherence": coherence}


def readout_fields(labels: pd.DataFrame, sums: dict[str, Tensor], space: NumberSpace) -> dict[str, Any]:
    """The fields of spectra that went through a model's readout. `labels` has one row for each."""
    magnitude = sums["amplitude"] / sums["count"]
    if not magnitude.isfinite().all():
        raise InputError("The vectors hold NaN or infinity, so they have no spectrum.")
    power, coherence = (sums[name] / sums["count"] for name in ("power", "coherence"))
    columns, rows = {"magnitude": magnitude}, None
    if space.is_short:
        columns["excess"], columns["p_value"] = alignment_test(*_powers_and_lengths(sums, space), space.rows)
        coherence = torch.zeros_like(coherence)  # A neighbour is a wave of its own here, and no spill.
    else:
        rows = space.rows.float()
        columns["excess"] = excess(magnitude, rows)
    if "inside" in sums:
        columns |= _tracking_columns(sums, space.periods)
    return _fields(labels, columns, power, coherence, space.cycle, space.spelling.ids) | {"readout_rows": rows}


def _powers_and_lengths(sums: dict[str, Tensor], space: NumberSpace) -> tuple[Tensor, Tensor]:
    """Of the part of the vectors that moves with the answer; or without answers, of the whole vectors."""
    if "inside" not in sums:
        return sums["power"], sums["length"]
    moving = sums["turned_vector"] - sums["vector"] * sums["turn"][:, None] / sums["inside"]
    coefficients = (moving * torch.view_as_complex(space.rows.mT.contiguous())).sum(-1)
    return coefficients.abs().square(), moving.abs().square().sum(-1)


def background_fields(
    labels: pd.DataFrame, signals: list[Float[Tensor, "number width"]], *, residues: bool = False
) -> dict[str, Any]:
    """The fields of spectra of vectors over the numbers. Magnitude is the root mean square over their dimensions."""
    cycle, parts = len(signals[0]), []
    for signal in signals:
        coefficients = transform((signal - signal[0]).double().T)  # A constant would leave rounding errors to test.
        sums = sums_of(coefficients[:, None])
        parts.append([sums["power"][0] / sums["count"], sums["coherence"][0] / sums["count"]])
        parts[-1] += background_test(coefficients, cycle)
    power, coherence, over, p_values = map(torch.stack, zip(*parts, strict=True))
    columns = {"magnitude": power.sqrt(), "excess": over, "p_value": (p_values * len(signals)).clamp(max=1)}
    return _fields(labels, columns, power, coherence, cycle, residues)
