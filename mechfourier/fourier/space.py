"""A model's number tokens as a line to take spectra over."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Indices, as_indices, as_list
from mechfourier.core.errors import InputError, check_choice
from mechfourier.fourier.transform import CONVENTIONS, component_rows, cycle_of, periods_of
from mechfourier.study import Spelling, Study

CUTOFF_PERIOD = 10.4
_MOST_TRIMMED, _MOST_TRIMMED_UNSAID = 0.02, 0.002
_ON_A_BIN = 1e-3
_FEW_COMPONENTS = 12
Periods = float | Iterable[float]
Frequencies = Sequence[float]
"""How often each wave repeats across the number space: a component's index, or a float between two of them."""


class NumberLine:
    """The tokens of a number space, and the components of the transform over them.

    Attributes:
        size: How many of the numbers the transform covers. The exact convention trims the tokenizer's own run to a
            multiple of 10, so that periods 2, 2.5, 5 and 10 fall on bins, if that drops only a few numbers from its
            end. A space given by `numbers=`, or that of a model with no tokenizer, is never trimmed.
        cycle: The longest period.
        notes: Says what was trimmed, or why nothing was, where that could change the periods that are found.
    """

    def __init__(self, spelling: Spelling, convention: str = "exact") -> None:
        check_choice("convention", convention, CONVENTIONS)
        if spelling.ids and convention != "exact":
            raise InputError(
                f"convention={convention!r} closes the circle one number early, which puts every frequency of a model "
                "without a tokenizer between the bins. Leave it out."
            )
        self.convention, self.spelling = convention, spelling
        self.size, self.notes = len(spelling.values), list[str]()
        if convention == "exact" and not spelling.given and not spelling.circular:
            self.size, self.notes = _trimmed(len(spelling.values))
        self.cycle = cycle_of(self.size, convention)
        if self.cycle < 2:
            raise InputError(
                f"The number space has {len(self.spelling.values)} single tokens, too few for a spectrum. "
                "mf.fourier.audit_tokenizer shows why; mf.fourier.operand_spectrum works with any tokenizer."
            )
        self.start = self.spelling.values.start
        self.periods = periods_of(self.cycle)
        self.components = list(range(1, len(self.periods) + 1))

    @property
    def is_short(self) -> bool:
        """Whether the components are too few to be each other's background, as those of digits or months are."""
        return len(self.components) <= _FEW_COMPONENTS

    def facts(self) -> dict[str, Any]:
        span = [self.start, self.start + self.size - 1]
        return {
            "convention": self.convention,
            "numbers": self.spelling.words or span,
            "leading_space": bool(self.spelling.lead),
            "circular": self.spelling.circular,
        }

    def wave_columns(self, frequency: float) -> dict[str, float]:
        """What a table's row calls a wave: its period and, round a circle of residues, its frequency."""
        return ({"frequency": frequency} if self.spelling.ids else {}) | {"period": self.period_of(frequency)}

    def period_of(self, frequency: float) -> float:
        """The period as it was given, without the rounding of two divisions."""
        period = self.cycle / frequency
        return period if isinstance(frequency, int) else round(period, 9)

    def places(self, answers: Any) -> tuple[Tensor, Tensor]:
        """Each answer's place on the line, and whether it lies inside the transform's window."""
        places = torch.as_tensor(answers) - self.start
        return places, (places >= 0) & (places < self.size)

    def shortest(self, errors: Tensor) -> Tensor:
        """Errors as they are on a line, and the shorter way round a circle of residues."""
        return wrapped(errors, self.cycle) if self.spelling.ids else errors

    def band(self, which: str, cutoff_period: float) -> list[int]:
        """The "high" components, whose period is at most the cutoff, or the "low" ones."""
        chosen = [k for k in self.components if (self.cycle / k <= cutoff_period * (1 + 1e-9)) == (which == "high")]
        if not chosen:
            raise InputError(
                f"cutoff_period={cutoff_period} leaves no {which} component: periods run from "
                f"{float(self.periods[-1]):.4g} to {self.cycle}."
            )
        return chosen

    def choose(self, periods: Periods | None = None, components: Indices | None = None) -> list[int]:
        """Components by period, by index, or both. A period between two bins is refused, not rounded."""
        return [self._on_a_bin(frequency) for frequency in self.frequencies(periods, components)]

    def frequencies(self, periods: Periods | None = None, components: Indices | None = None) -> list[float]:
        """Waves by period, by index, or both. They may lie between the bins, in the exact convention on a line."""
        listed = [] if periods is None else as_list("periods", periods)
        chosen = [
            *map(self._frequency_of, listed),
            *(() if components is None else as_indices("components", components)),
        ]
        if not chosen:
            raise InputError("No component is chosen. Give at least one period or component.")
        if stray := [k for k in chosen if isinstance(k, int) and not 1 <= k <= len(self.periods)]:
            raise InputError(f"There is no component {stray[0]}. They run from 1 to {len(self.periods)}.")
        chosen = list(dict.fromkeys(chosen))
        if len(chosen) > len(self.periods):
            raise InputError(f"{len(chosen):,} periods are chosen, but the space has {len(self.periods)} components.")
        return chosen

    def waves(self, frequencies: Frequencies, places: Tensor | None = None) -> Float[Tensor, "wave 2 place"]:
        """Each wave's cosine and negative sine, centred. On a bin, these are the rows of the exact transform.

        They are given over the whole space, or at some `places` counted from its start.
        """
        turns, everywhere = torch.tensor(frequencies, dtype=torch.float64), torch.arange(self.size)
        wanted = everywhere if places is None else torch.cat([everywhere, places])
        angles = 2 * math.pi * turns[:, None] * wanted / self.cycle
        waves = torch.stack([angles.cos(), -angles.sin()], dim=1) * math.sqrt(2 / self.cycle)
        is_parity = 2 * turns == self.cycle
        waves[is_parity, 0] /= math.sqrt(2)
        waves[is_parity, 1] = 0
        waves -= waves[..., : self.size].mean(-1, keepdim=True)
        return waves if places is None else waves[..., self.size :]

    def fit(self, frequencies: Frequencies) -> Float[Tensor, "wave 2 number"]:
        """Takes a signal to its least-squares coefficients on `waves`, which between the bins are not orthogonal."""
        return torch.linalg.pinv(self.waves(frequencies).flatten(0, 1).T, rtol=1e-7).unflatten(0, (-1, 2))

    def _frequency_of(self, period: Any) -> float:
        if not isinstance(period, Real) or not float(self.periods[-1]) * 0.999 <= float(period) <= self.cycle:
            raise InputError(f"There is no period {period!r}. They run from {self.periods[-1]:.4g} to {self.cycle}.")
        frequency = self.cycle / float(period)
        if abs(frequency - round(frequency)) <= _ON_A_BIN:
            return round(frequency)
        if self.spelling.circular or self.convention != "exact" or frequency > len(self.periods):
            return self._on_a_bin(frequency)
        return frequency

    def _on_a_bin(self, frequency: float) -> int:
        if isinstance(frequency, int):
            return frequency
        below, above = int(frequency), int(frequency) + 1
        raise InputError(
            f"Period {self.cycle / frequency:g} falls between components {below} (period {self.cycle / below:.6g}) and "
            f"{above} (period {self.cycle / above:.6g}). Choose one of those, or a numbers= whose size it divides."
        )


def wrapped(errors: Tensor, cycle: int) -> Tensor:
    return (errors + cycle // 2) % cycle - cycle // 2


def bins_among(frequencies: Frequencies) -> list[int]:
    return [k for k in frequencies if isinstance(k, int)]


def between_bins(frequencies: Frequencies) -> list[float]:
    return [k for k in frequencies if not isinstance(k, int)]


def wave_name(facts: dict[str, Any], period: float, digits: int = 4) -> str:
    """What to call a wave in a result with this provenance. On a circle of residues, people count its frequency."""
    if not facts.get("circular"):
        return f"period {period:.{digits}g}"
    numbers = facts["numbers"]
    size = len(numbers) if isinstance(numbers[0], str) else numbers[1] - numbers[0] + 1
    return f"frequency {round(cycle_of(size, facts['convention']) / period)}"


def _trimmed(run: int) -> tuple[int, list[str]]:
    """A short run is often a whole circle of residues, and cutting that would turn each wave into false ones."""
    dropped = run % 10
    if dropped > max(1, _MOST_TRIMMED * run):
        note = (
            f"The number space is all {run} single-token numbers, so periods 2, 5 and 10 may fall between its bins. "
            f"For a model that counts in tens, pass numbers={run - dropped}."
        )
        return run, [note] if run > 10 else []
    note = (
        f"The numbers 0 to {run - 1} are trimmed to the first {run - dropped}, so that periods 2, 5 and 10 fall on "
        f"bins. For a model that counts modulo {run}, that gives false periods: pass numbers={run}."
    )
    return run - dropped, [note] if dropped > _MOST_TRIMMED_UNSAID * run else []


class NumberSpace(NumberLine):
    """A study's number line, with the readout that takes the model's vectors onto it.

    With `edited`, the readout is the one that the model has under its active interventions.
    """

    def __init__(self, study: Study, convention: str = "exact", *, edited: bool = False) -> None:
        study.parts.require_head("Reading the residual stream as logits", "causal")
        super().__init__(study.numbers, convention)
        if convention == "paper":
            study.parts.require_unfolded('convention="paper"')
        self.readout = study.readout(self.spelling.token_ids, edited=edited and convention == "exact")
        self.matrix = self.readout.directions if convention == "exact" else self.readout.raw
        self.carried = study.parts.carried
        self._placed: dict[Any, Tensor] = {}

    @cached_property
    def rows(self) -> Float[Tensor, "component 2 d_model"]:
        """`F @ W_U`, in float64."""
        return component_rows(self.matrix[: self.size], self.convention)

    def rows_of(self, frequencies: Frequencies) -> Float[Tensor, "row d_model"]:
        """These waves' rows, without the sine of period 2, which is zero."""
        wanted = [(k - 1, part) for k in bins_among(frequencies) for part in (0, 1) if part == 0 or 2 * k != self.cycle]
        rows = [self.rows[tuple(torch.tensor(wanted).T)]] if wanted else []
        if between := between_bins(frequencies):
            rows.append(self.waves(between).flatten(0, 1) @ self.matrix[: self.size])
        return torch.cat(rows)

    def coefficient_rows(self, frequencies: Frequencies) -> Float[Tensor, "wave 2 d_model"]:
        """What takes a vector to the real and the imaginary part of each of these waves' coefficients."""
        if between_bins(frequencies):
            return self.fit(frequencies) @ self.matrix[: self.size]
        return self.rows[torch.tensor(frequencies) - 1]

    def scale(self, residual: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        """What the final norm divides a residual by. The paper's convention has no norm."""
        return self.readout.scale(residual) if self.convention == "exact" else torch.ones_like(residual[..., :1])

    def project(self, vectors: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch number"]:
        """Vectors, already scaled, as logits over all the numbers of the space."""
        key = vectors.device, vectors.dtype
        if key not in self._placed:
            self._placed[key] = self.matrix.T.to(vectors)
        return vectors @ self._placed[key]

    def residual_logits(self, residual: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch number"]:
        logits = self.project(residual / self.scale(residual))
        return logits + self.readout.bias.to(logits) if self.convention == "exact" else logits
