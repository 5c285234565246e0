"""What is done around a format's rounding: smoothing, rotating and keeping channels. Nothing here knows of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechfourier.interventions.quantization.formats import Format
from mechfourier.models.backends.linear import LinearLayer, Product
from mechfourier.models.precision import widened

_SMALLEST_RANGE = 1e-5  # Smoothing would divide by zero in a channel that calibration never saw used.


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
        if weight.ndim == 3:
            return torch.stack([self.weights(expert) for expert in weight])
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
