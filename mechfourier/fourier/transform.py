"""The Fourier transform over a line of numbers, in both conventions. Component k has period `cycle / k`."""

import math

import torch
from einops import rearrange
from jaxtyping import Complex, Float
from torch import Tensor

from mechfourier.core.memo import by_content

CONVENTIONS = ("exact", "paper")


def cycle_of(size: int, convention: str) -> int:
    """The longest period. The paper's basis closes the circle one number early."""
    return size - (convention == "paper")


def periods_of(cycle: int) -> Float[Tensor, " component"]:
    return cycle / torch.arange(1, cycle // 2 + 1, dtype=torch.float64)


def _row_scales(cycle: int, convention: str) -> Float[Tensor, " component"]:
    scales = torch.full((cycle // 2,), math.sqrt(2 / cycle), dtype=torch.float64)
    if convention == "exact" and cycle % 2 == 0:
        scales[-1] = math.sqrt(1 / cycle)  # Period 2 has a cosine of ±1, and no sine.
    return scales


def transform(signal: Float[Tensor, "*batch number"], convention: str = "exact") -> Complex[Tensor, "*batch component"]:
    """Each component's coefficient as `cos - i·sin`. The constant is left out."""
    cycle = cycle_of(signal.shape[-1], convention)
    if convention == "paper":  # The last number has the phase of the first.
        signal = torch.cat([signal[..., :1] + signal[..., -1:], signal[..., 1:-1]], dim=-1)
    return torch.fft.rfft(signal)[..., 1:] * _row_scales(cycle, convention).to(signal)


@by_content
def component_rows(matrix: Float[Tensor, "number width"], convention: str) -> Float[Tensor, "component 2 width"]:
    """The rows of `F @ matrix`: for each component, what gives its coefficient's real part and its imaginary part."""
    return rearrange(torch.view_as_real(transform(matrix.T, convention)), "width k part -> k part width").contiguous()


def phases(places: Float[Tensor, "*batch"], cycle: int) -> Complex[Tensor, "*batch component"]:
    """`exp(iωn)` at places on the number line. A wave that crests at n has a coefficient along its conjugate."""
    angles = 2 * math.pi * (places.double()[..., None] / periods_of(cycle))
    return torch.polar(torch.ones_like(angles), angles)


def waves(
    coefficients: Complex[Tensor, "*batch component"], size: int, convention: str = "exact"
) -> Float[Tensor, "*batch component number"]:
    """Each component as a wave over the numbers. In the exact convention they sum to the signal less its mean."""
    cycle = cycle_of(size, convention)
    turns = phases(torch.arange(size, dtype=torch.float64), cycle).T
    return (coefficients[..., None] * turns).real * _row_scales(cycle, convention)[:, None]


def band_limited(signal: Float[Tensor, "*batch number"], components: list[int]) -> Float[Tensor, "*batch number"]:
    """The part of a signal that lies in these components, in the exact convention."""
    kept = torch.zeros(signal.shape[-1] // 2 + 1, dtype=signal.dtype, device=signal.device)
    kept[components] = 1
    return torch.fft.irfft(torch.fft.rfft(signal) * kept, signal.shape[-1])
