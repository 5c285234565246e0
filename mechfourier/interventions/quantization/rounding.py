"""The arithmetic of simulated quantisation. Nothing here knows of a model."""

from dataclasses import dataclass
from numbers import Real
from reprlib import repr as brief

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.models.precision import widened

MAX_BITS = 32
USUAL_SMOOTHING = 0.5
_MOST_CHANNELS = 1 << 20
_SMALLEST_RANGE = 1e-5  # Smoothing would divide by zero in a channel that calibration never saw used.


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How layers are rounded. The fields are the arguments of `mf.quantized`, with `smooth` as a strength or None."""

    bits: int
    inputs: str | None
    input_bits: int
    smooth: float | None = None
    rotate: bool = False
    keep_channels: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("bits", self.bits, 2, MAX_BITS)
        check_count("input_bits", self.input_bits, 2, MAX_BITS)
        check_choice("inputs", self.inputs, ("tensor", "token", None))
        check_choice("rotate", self.rotate, (False, True))
        check_count("keep_channels", self.keep_channels, 0, _MOST_CHANNELS)
        check_count("seed", self.seed, 0, 2**63 - 1)
        if self.smooth is not None and not (isinstance(self.smooth, Real) and 0 <= self.smooth <= 1):
            raise InputError(f"smooth={brief(self.smooth)} must be True, False, or a strength from 0 to 1.")

    @classmethod
    def of(cls, bits: int, inputs: str | None, input_bits: int | None) -> "Scheme":
        """Plain rounding, from a user's arguments."""
        if inputs is None and input_bits is not None:
            raise InputError("inputs=None rounds the weights alone, so input_bits= would do nothing. Leave one out.")
        return cls(bits=bits, inputs=inputs, input_bits=bits if input_bits is None else input_bits)

    @property
    def needs_calibration(self) -> bool:
        return self.inputs == "tensor" or self.smooth is not None or self.keep_channels > 0

    def __str__(self) -> str:
        parts = [f"{self.bits}-bit weights"]
        if self.inputs is not None:
            parts[0] += f" and {self.input_bits}-bit inputs (one scale per {self.inputs})"
        if self.keep_channels:
            parts.append(f"{self.keep_channels} channels kept")
        if self.smooth is not None:
            parts.append(f"smoothed by {float(self.smooth)}")
        if self.rotate:
            parts.append(f"rotated with seed {self.seed}")
        return ", ".join(parts)


def rounded(x: Float[Tensor, "*row width"], bits: int, limit: Tensor | None = None) -> Float[Tensor, "*row width"]:
    """The nearest of the evenly spaced values from `-limit` to `limit`: 255 of them for 8 bits.

    Without a limit, each row has its own largest magnitude as one.
    """
    top = 2 ** (bits - 1) - 1
    limit = x.abs().amax(-1, keepdim=True) if limit is None else limit.to(x)
    step = (limit / top).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / step).round_().clamp_(-top, top).mul_(step)


def hartley(x: Float[Tensor, "*row width"]) -> Float[Tensor, "*row width"]:
    """An orthogonal map that is its own inverse, and spreads any one channel over all of them.

    It does what quantisers use a Hadamard matrix for, at any width.
    """
    spectrum = torch.fft.fft(x, norm="ortho")
    return spectrum.real - spectrum.imag


def smoothing_divisors(
    input_maxima: Float[Tensor, " width"], weight_maxima: Float[Tensor, " width"], strength: float
) -> Float[Tensor, " width"]:
    """What each input channel is divided by, and its weights are multiplied by (Xiao et al. 2023)."""
    inputs, weights = input_maxima.clamp(min=_SMALLEST_RANGE), weight_maxima.clamp(min=_SMALLEST_RANGE)
    return inputs**strength / weights ** (1 - strength)


@dataclass(frozen=True)
class Rounder:
    """Rounds one linear layer's operands, in at least fp32.

    They are smoothed and rotated, rounded, and then taken back. Their product is that of the rounded values, and
    another rounder can follow.

    Attributes:
        channels: The input channels to round. None is all of them.
        divisors: What smoothing divides each of those by.
        signs: What each is multiplied by before the rotation, which makes that a random one.
        input_limit: The largest input that can be represented. None gives each token its own.
    """

    scheme: Scheme
    channels: Int[Tensor, " channel"] | None = None
    divisors: Float[Tensor, " channel"] | None = None
    signs: Float[Tensor, " channel"] | None = None
    input_limit: Float[Tensor, ""] | None = None

    def inputs(self, x: Tensor) -> Tensor:
        if self.scheme.inputs is None:
            return widened(x)
        return self._round(widened(x), self.scheme.input_bits, self.input_limit, is_input=True)

    def weights(self, weight: Tensor) -> Tensor:
        return self._round(widened(weight), self.scheme.bits, None, is_input=False)

    def before_rounding(self, x: Tensor, *, is_input: bool = True) -> Tensor:
        """The values that are put on the grid."""
        if self.channels is not None:
            x = x.index_select(-1, self.channels.to(x.device))
        if self.divisors is not None:
            x = x / self.divisors.to(x) if is_input else x * self.divisors.to(x)
        if self.signs is not None:
            x = hartley(x * self.signs.to(x))
        return x

    def _round(self, whole: Tensor, bits: int, limit: Tensor | None, *, is_input: bool) -> Tensor:
        x = rounded(self.before_rounding(whole, is_input=is_input), bits, limit)
        if self.signs is not None:
            x = hartley(x) * self.signs.to(x)
        if self.divisors is not None:
            x = x * self.divisors.to(x) if is_input else x / self.divisors.to(x)
        return x if self.channels is None else whole.index_copy(-1, self.channels.to(x.device), x)
