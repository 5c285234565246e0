"""Results that are spectra, and the running sums that they are made from."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Complex, Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.fourier.peaks import find_peaks
from mechfourier.fourier.significance import background_test, excess, readout_p_values
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.transform import periods_of, phases, transform


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Spectra(Result):
    """Spectra, one after another in `table`, with a row for each component.

    Attributes:
        cycle: The longest period.
        power: Each coefficient's mean square.
        coherence: How each coefficient goes with the next, which places a period between two bins.
        readout_rows: `F @ W_U`, for the null. None where `table` has p-values from the spectrum's own background.
    """

    keys: ClassVar[tuple[str, ...]]

    cycle: int
    power: Float[Tensor, "spectrum component"]
    coherence: Float[Tensor, "spectrum component"]
    readout_rows: Float[Tensor, "component 2 width"] | None = None

    def peaks(self, *, level: float = 0.05) -> pd.DataFrame:
        """One row for each peak, strongest first.

        `p_value` is corrected for every component of every spectrum here, so under the null the chance of any row at
        all is at most `level`. `period` is estimated where a wave lies between bins, and `component` is its nearest
        bin. The peak is harmonic number `harmonic` of `base_period`.
        """
        if not 0 < level < 1:
            raise InputError(f"level={level!r} must lie between 0 and 1.")
        observed = torch.tensor(self.table["excess"].to_numpy()).reshape(self.power.shape)
        if self.readout_rows is None:
            p_values = self.table["p_value"].to_numpy().reshape(self.power.shape)
        else:
            p_values = readout_p_values(observed, self.readout_rows).numpy()
        arrays = zip(p_values <= level, observed.numpy(), self.power.numpy(), self.coherence.numpy(), strict=True)
        found = {
            spectrum * self.power.shape[1] + peak.component - 1: peak
            for spectrum, parts in enumerate(arrays)
            for peak in find_peaks(*parts, self.cycle)
        }
        table = self.table.assign(p_value=p_values.ravel()).iloc[list(found)]
        for name, kind in (("period", float), ("base_period", float), ("harmonic", int)):
            table[name] = np.array([getattr(peak, name) for peak in found.values()], dtype=kind)
        first = [*self.keys, "period", "magnitude", "excess", "p_value", "base_period", "harmonic", "component"]
        table = table[first + [name for name in table if name not in first]]
        return table.sort_values("excess", ascending=False, kind="stable").reset_index(drop=True)

    def overview(self) -> pd.DataFrame:
        """Each peak component where it is strongest."""
        return self.peaks().drop_duplicates("component")

    def _peak_sentence(self) -> str:
        best = self.overview()
        if best.empty:
            return "No component stands out from its null."
        named = ", ".join(f"{row.period:.4g} ({row.excess:.1f}×)" for row in best.head(8).itertuples())
        more = f" and {len(best) - 8} more" if len(best) > 8 else ""
        return f"Peaks at periods {named}{more}."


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


def tracking_sums(
    coefficients: Complex[Tensor, "row spectrum component"], answers: Tensor, space: NumberSpace
) -> dict[str, Tensor]:
    """Sums for how the coefficients go with the answers, over the answers inside the transform's window."""
    places = answers.double() - space.start
    inside = (places >= 0) & (places < space.size)
    turns = phases(places[inside], space.cycle)
    chosen = (coefficients if inside.all() else coefficients[inside.to(coefficients.device)]).cpu()
    # The varying part can be a small difference of large sums, so only deviations are summed in single precision.
    centre = coefficients[0].cpu()
    deviations = chosen - centre
    parts = torch.view_as_real(deviations).flatten(1)
    squares = parts.square().sum(0).view(*centre.shape, 2).sum(-1)
    moved, centre = deviations.sum(0).to(torch.complex128), centre.to(torch.complex128)
    return {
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


def _table(labels: pd.DataFrame, periods: Tensor, columns: dict[str, Tensor]) -> pd.DataFrame:
    components = pd.DataFrame({"component": np.arange(1, len(periods) + 1), "period": periods.numpy()})
    return labels.merge(components, how="cross").assign(**{k: v.flatten().numpy() for k, v in columns.items()})


def readout_fields(labels: pd.DataFrame, sums: dict[str, Tensor], space: NumberSpace) -> dict[str, Any]:
    """The fields of spectra that went through a model's readout. `labels` has one row for each."""
    magnitude = sums["amplitude"] / sums["count"]
    if not magnitude.isfinite().all():
        raise InputError("The vectors hold NaN or infinity, so they have no spectrum.")
    rows = space.rows.float()
    columns = {"magnitude": magnitude, "excess": excess(magnitude, rows)}
    if "inside" in sums:
        columns |= _tracking_columns(sums, space.periods)
    moments = {name: sums[name] / sums["count"] for name in ("power", "coherence")}
    return {"table": _table(labels, space.periods, columns), "cycle": space.cycle, "readout_rows": rows, **moments}


def background_fields(labels: pd.DataFrame, signals: list[Float[Tensor, "number width"]]) -> dict[str, Any]:
    """The fields of spectra of vectors over the numbers. Magnitude is the root mean square over their dimensions."""
    cycle, parts = len(signals[0]), []
    for signal in signals:
        coefficients = transform((signal - signal[0]).double().T)  # A constant would leave rounding errors to test.
        sums = sums_of(coefficients[:, None])
        parts.append([sums["power"][0] / sums["count"], sums["coherence"][0] / sums["count"]])
        parts[-1] += background_test(coefficients, cycle)
    power, coherence, over, p_values = map(torch.stack, zip(*parts, strict=True))
    columns = {"magnitude": power.sqrt(), "excess": over, "p_value": (p_values * len(signals)).clamp(max=1)}
    return {"table": _table(labels, periods_of(cycle), columns), "cycle": cycle, "power": power, "coherence": coherence}
