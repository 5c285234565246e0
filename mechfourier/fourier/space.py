"""A model's number tokens as a line to take spectra over."""

from collections.abc import Iterable
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Indices, as_indices, as_list
from mechfourier.core.errors import InputError, check_choice
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.fourier.transform import CONVENTIONS, component_rows, cycle_of, periods_of
from mechfourier.models.backends import Backend
from mechfourier.models.readout import readout
from mechfourier.models.record import settled

CUTOFF_PERIOD = 10.4
_MOST_TRIMMED, _MOST_TRIMMED_UNSAID = 0.02, 0.002
Periods = float | Iterable[float]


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

    def facts(self) -> dict[str, Any]:
        span = [self.start, self.start + self.size - 1]
        return {
            "convention": self.convention,
            "numbers": self.spelling.words or span,
            "leading_space": bool(self.spelling.lead),
        }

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
        listed = [] if periods is None else as_list("periods", periods)
        chosen = [
            *map(self._component_at, listed),
            *(() if components is None else as_indices("components", components)),
        ]
        if not chosen:
            raise InputError("No component is chosen. Give at least one period or component.")
        if stray := [k for k in chosen if not 1 <= k <= len(self.periods)]:
            raise InputError(f"There is no component {stray[0]}. They run from 1 to {len(self.periods)}.")
        return list(dict.fromkeys(chosen))

    def _component_at(self, period: Any) -> int:
        if not isinstance(period, Real) or not float(self.periods[-1]) * 0.999 <= float(period) <= self.cycle:
            raise InputError(f"There is no period {period!r}. They run from {self.periods[-1]:.4g} to {self.cycle}.")
        place = self.cycle / float(period)
        if abs(place - round(place)) > 1e-3:
            below, above = int(place), int(place) + 1
            raise InputError(
                f"Period {period:g} falls between components {below} (period {self.cycle / below:.6g}) and {above} "
                f"(period {self.cycle / above:.6g}). Choose one of those, or a numbers= whose size it divides."
            )
        return round(place)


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
    """A number line with the readout that takes a model's vectors onto it."""

    def __init__(self, backend: Backend, numbers: Numbers = None, convention: str = "exact") -> None:
        backend.require_head("Reading the residual stream as logits", "causal")
        super().__init__(settled(backend, numbers), convention)
        if convention == "paper":
            backend.require_unfolded('convention="paper"')
        self.readout = readout(backend, self.spelling.token_ids)
        self.matrix = self.readout.directions if convention == "exact" else self.readout.raw
        self._placed: dict[Any, Tensor] = {}

    @cached_property
    def rows(self) -> Float[Tensor, "component 2 d_model"]:
        """`F @ W_U`, in float64."""
        return component_rows(self.matrix[: self.size], self.convention)

    def rows_of(self, components: list[int]) -> Float[Tensor, "row d_model"]:
        """These components' rows, without the sine of period 2, which is zero."""
        wanted = [(k - 1, part) for k in components for part in (0, 1) if not (part and 2 * k == self.cycle)]
        return self.rows[tuple(torch.tensor(wanted).T)]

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
