"""What is done around a format's rounding: smoothing, rotating and keeping channels. Nothing here knows of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from reprlib import repr as brief

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.fingerprint import abridged
from mechfourier.interventions.quantization.formats import Format, rounded
from mechfourier.models.backends.linear import LinearLayer, Product
from mechfourier.models.precision import widened

MAX_BITS = 32
USUAL_SMOOTHING = 0.5
_MOST_CHANNELS = 1 << 20
_SMALLEST_RANGE = 1e-5  # Smoothing would divide by zero in a channel that calibration never saw used.


@dataclass(frozen=True)
class Scheme:
    """How layers are rounded. The fields are the arguments of `mf.quantized`, with `smooth` as a strength or None."""

    format: Format | Mapping[str, Format | None]
    inputs: str | None = "token"
    input_bits: int | None = None
    smooth: float | None = None
    rotate: bool = False
    keep_channels: int | Mapping[str, tuple[int, ...]] = 0
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("inputs", self.inputs, ("tensor", "token", None))
        check_choice("rotate", self.rotate, (False, True))
        check_count("keep_channels", self.widest_kept, 0, _MOST_CHANNELS)
        check_count("seed", self.seed, 0, 2**63 - 1)
        if self.smooth is not None and not (isinstance(self.smooth, Real) and 0 <= self.smooth <= 1):
            raise InputError(f"smooth={brief(self.smooth)} must be True, False, or a strength from 0 to 1.")
        if self.input_bits is not None:
            check_count("input_bits", self.input_bits, 2, MAX_BITS)
            if self.inputs is None:
                raise InputError(
                    "inputs=None rounds the weights alone, so input_bits= would do nothing. Leave one out."
                )
        if self.inputs == "tensor" and self._formats and not self._rounds_inputs:
            raise InputError(f"{self._formats[0].name} leaves the inputs alone, so inputs='tensor' would do nothing.")

    def applied_to(self, format: Format) -> Format:
        """A format with its inputs rounded as this scheme asks."""
        if self.input_bits is not None:
            return replace(format, inputs=partial(rounded, bits=self.input_bits))
        return replace(format, inputs=None) if self.inputs is None else format

    @property
    def widest_kept(self) -> int:
        return 0 if isinstance(self.keep_channels, Mapping) else self.keep_channels

    @property
    def needs_calibration(self) -> bool:
        return self.inputs == "tensor" or self.smooth is not None or self.widest_kept > 0

    @property
    def _formats(self) -> list[Format]:
        return [self.format] if isinstance(self.format, Format) else list(filter(None, self.format.values()))

    @property
    def _rounds_inputs(self) -> bool:
        return any(self.applied_to(format).inputs for format in self._formats)

    def __str__(self) -> str:
        if isinstance(self.format, Format):
            parts = [f"{self.format.name} weights"]
        else:
            pairs = tuple(f"{name}={own and own.name}" for name, own in self.format.items())
            parts = [abridged(pairs) if pairs else "exact blocks"]
        if self._rounds_inputs:
            bits = self.input_bits or max(8, *(own.value_bits for own in self._formats if own.inputs))
            parts[0] += f" and {bits}-bit inputs (one scale per {self.inputs})"
        if self.keep_channels:
            kept = abridged(tuple(self.keep_channels.items())) if isinstance(self.keep_channels, Mapping) else None
            parts.append(f"{kept or self.keep_channels} channels kept")
        if self.smooth is not None:
            parts.append(f"smoothed by {float(self.smooth)}")
        if self.rotate:
            parts.append(f"rotated with seed {self.seed}")
        return ", ".join(parts)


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
        kept: The input channels that stay exact. They are zero while the rest are rounded, and so set no scale.
        divisors: What smoothing divides each channel by.
        signs: What each is multiplied by before the rotation, which makes that a random one.
        input_limit: The largest input that can be represented. None gives each token its own.
    """

    format: Format
    layer: LinearLayer
    kept: Bool[Tensor, " channel"] | None = None
    divisors: Float[Tensor, " channel"] | None = None
    signs: Float[Tensor, " channel"] | None = None
    input_limit: Float[Tensor, ""] | None = None

    def inputs(self, x: Tensor) -> Tensor:
        if self.format.inputs is None:
            return widened(x) if x.is_floating_point() else x  # An embedding is given token ids.
        return self._round(partial(self.format.inputs, limit=self.input_limit), x, is_input=True)

    def weights(self, weight: Tensor, product: Product | None = None) -> Tensor:
        """Where `product` computes a part of a fused layer, its weights are rounded as a part of that whole matrix."""
        products = self.layer.products
        if self.format.by_row or len(products) == 1 or product is None:
            return self._round(self.format.weights, weight, is_input=False)
        parts = [weight if own is product else own.weight().to(weight) for own in products]
        return self.weights(torch.cat(parts)).split([len(part) for part in parts])[products.index(product)].clone()

    def before_rounding(self, x: Tensor, *, is_input: bool = True) -> Tensor:
        """The values that are put on the grid."""
        if self.kept is not None:
            x = x.masked_fill(self.kept.to(x.device), 0)
        if self.divisors is not None:
            x = widened(x) / self.divisors.to(x.device) if is_input else widened(x) * self.divisors.to(x.device)
        return x if self.signs is None else hartley(widened(x) * self.signs.to(x.device))

    def _round(self, function: Callable[[Tensor], Tensor], whole: Tensor, *, is_input: bool) -> Tensor:
        x = function(self.before_rounding(whole, is_input=is_input))
        if self.signs is not None:
            x = hartley(x) * self.signs.to(x)
        if self.divisors is not None:
            x = x * self.divisors.to(x) if is_input else x / self.divisors.to(x)
        return x if self.kept is None else torch.where(self.kept.to(x.device), whole, x)
