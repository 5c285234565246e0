"""What a peak has to beat: random directions through the readout, shuffled answers, or a smooth background."""

import math

import numpy as np
import torch
from jaxtyping import Complex, Float
from scipy import special
from torch import Tensor

from mechfourier.core.memo import by_content

_DRAWS = 20_000
_REACH = 12
"""The background at a component is fitted to at most this many neighbours on each side."""


def excess(
    magnitude: Float[Tensor, "*batch component"], rows: Float[Tensor, "component 2 width"]
) -> Float[Tensor, "*batch component"]:
    """Magnitude over the norm of the component's readout rows, relative to the median component."""
    norms = rows.flatten(1).norm(dim=1).to(magnitude)
    readable = norms > 1e-6 * norms.max()
    ratio = torch.where(readable, magnitude / norms, 0)
    median = torch.from_numpy(np.median(ratio[..., readable].numpy(), axis=-1, keepdims=True))
    # The floor keeps rounding errors from standing out in a spectrum that has no noise at all.
    return (ratio / torch.maximum(median, 1e-4 * ratio.amax(-1, keepdim=True))).nan_to_num(0)


@by_content
def _largest_by_chance(rows: Tensor, draws: int) -> Tensor:
    """The largest excess of each of many random directions, in ascending order."""
    flat = rows.flatten(0, 1).T
    mixing = (torch.linalg.qr(flat.double(), mode="r").R if len(flat) > flat.shape[1] else flat).float()
    generator, largest = torch.Generator().manual_seed(0), []
    for _ in range(0, draws, 2000):
        parts = (torch.randn(2000, len(mixing), generator=generator) @ mixing).unflatten(1, (-1, 2))
        largest.append(excess(torch.hypot(parts[..., 0], parts[..., 1]), rows).amax(1))
    return torch.cat(largest).double().sort().values


def readout_p_values(
    observed: Float[Tensor, "spectrum component"], rows: Float[Tensor, "component 2 width"]
) -> Float[Tensor, "spectrum component"]:
    """The chance that any component of any of these spectra would reach this excess, were they of random directions.

    The null is one direction to a spectrum. A mean over differing prompts varies less, so the test errs toward caution.
    """
    null = _largest_by_chance(rows, max(_DRAWS, 100 * len(observed)))
    beaten_by = len(null) - torch.searchsorted(null, observed.double().contiguous())
    return (len(observed) * (beaten_by + 1).double() / (len(null) + 1)).clamp(max=1)


def alignment_test(
    power: Float[Tensor, "spectrum component"],
    lengths: Float[Tensor, "spectrum #component"],
    rows: Float[Tensor, "component 2 width"],
) -> tuple[Float[Tensor, "spectrum component"], Float[Tensor, "spectrum component"]]:
    """Each amplitude over that of a random direction as long, and its p-value corrected for all of them.

    It needs no other component as a background, so it can succeed where there are few and all are strong.

    Args:
        power: The squared amplitude that some vectors have through the readout.
        lengths: Their squared lengths.
        rows: The readout.
    """
    ratio = (power / (lengths * rows.square().mean(-1).sum(-1))).nan_to_num(0, posinf=0).sqrt()
    # The tail is heaviest if all the variance lies along one axis of the complex plane, as it does for period 2.
    return ratio, (torch.erfc(ratio / math.sqrt(2)) * ratio.numel()).clamp(max=1)


def tracking_p_values(tracking: Float[Tensor, "*batch"], problems: int) -> Float[Tensor, "*batch"]:
    """An upper bound on the chance that noise goes this well with the answers' wave."""
    return (1 - tracking.nan_to_num(0).square()).clamp(min=0) ** (max(problems - 2, 0) / 2)


def background_test(
    coefficients: Complex[Tensor, "width component"], cycle: int
) -> tuple[Float[Tensor, " component"], Float[Tensor, " component"]]:
    """Each component's excess over its neighbours' trend, and its p-value corrected for the number of components.

    The first two components have too few neighbours below them to tell a peak from a trend, and get a p-value of 1.
    """
    values = coefficients.to(torch.complex128).numpy().T
    power = np.square(np.abs(values)).sum(1)
    if not power.any():
        return torch.zeros(len(power), dtype=torch.float64), torch.ones(len(power), dtype=torch.float64)
    floor = 1e-8 * power.max() + 1e-300
    directions = values / np.sqrt(np.maximum(power, floor))[:, None]
    parts = np.concatenate([directions.real, directions.imag])
    overlaps = parts @ parts.T
    usable = np.ones(len(power), dtype=bool)
    ratio, p_values = _against_neighbours(np.maximum(power, floor), overlaps, usable, cycle)
    if (found := p_values < 0.01).any():  # Peaks lift the background of their neighbours, so look again without them.
        ratio, p_values = _against_neighbours(np.maximum(power, floor), overlaps, ~found, cycle)
    return torch.from_numpy(np.sqrt(ratio)), torch.from_numpy(p_values)


def _against_neighbours(
    power: np.ndarray, overlaps: np.ndarray, usable: np.ndarray, cycle: int
) -> tuple[np.ndarray, np.ndarray]:
    size = len(power)
    # A power law is a straight line against this, which also levels off at period 2 as every spectrum does.
    axis, level = np.log(np.sin(np.pi * np.arange(1, size + 1) / cycle)), np.log(power)
    ratio, p_values = np.ones(size), np.ones(size)
    for place in range(2, size):
        low, high = max(place - _REACH, (place - 1) // 3), min(place + _REACH, 2 * place + 4, size - 1)
        near = np.array([other for other in range(low, high + 1) if other != place and usable[other]], dtype=int)
        if len(near) < 4:
            continue
        design = np.stack([np.ones(len(near)), axis[near] - axis[place]], axis=1)
        solver = np.linalg.pinv(design)
        fit = solver @ level[near]
        scatter = np.square(level[near] - design @ fit).sum() / (len(near) - 2)
        # Power is a weighted chi-squared. Its tail is no heavier than if every weight were the largest.
        both = np.concatenate([near, near + size])
        strengths = np.linalg.eigvalsh(overlaps[np.ix_(both, both)])
        freedom = 2 * max(1.0, strengths.sum() / max(strengths[-1], 1e-12))
        freedom = max(2.0, min(freedom, 2 / max(scatter, 1e-12) + 1))  # A poor fit earns less confidence.
        background = fit[0] + math.log(freedom / 2) - special.digamma(freedom / 2)
        ratio[place] = math.exp(level[place] - background)
        own_freedom = freedom / 2 if 2 * (place + 1) == cycle else freedom
        fit_freedom = 2 / (special.polygamma(1, freedom / 2) * np.square(solver[0]).sum()) + 1
        p_values[place] = special.fdtrc(own_freedom, fit_freedom, ratio[place])
    return ratio, np.minimum(1, p_values * max(size - 2, 1))
