"""The mathematics of modular arithmetic, as functions of tensors. Frequency k repeats k times round the circle of p."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from mechfourier.fourier.transform import band_limited, transform

KEY_SHARE = 0.01
"""A key frequency holds more than this share of the power."""
PRINCIPAL_COMPONENTS = 4
SYMMETRIC, IRRELEVANT, CIRCULAR = 0.9, 0.4, 0.99
"""The cut-offs that tell a pizza from a clock."""
_FLAT = 1e-12  # Variation whose power is below this share of the values' own is rounding.


def frequency_shares(signals: Float[Tensor, "signal number"]) -> Float[Tensor, " frequency"]:
    """The share of these signals' power in each frequency from 1 up, the constant aside. It is 0 if all are flat."""
    power, whole = torch.zeros(signals.shape[1] // 2, dtype=torch.float64), 0.0
    for part in signals.split(4096):
        power += transform(part.double()).abs().square().sum(0)
        whole += float(part.double().square().sum())
    return power / power.sum() if power.sum() > _FLAT * whole else torch.zeros_like(power)


def key_frequencies(shares: Float[Tensor, " frequency"]) -> list[int]:
    """The strongest first."""
    return [int(index) + 1 for index in shares.argsort(descending=True) if shares[index] > KEY_SHARE]


def sums_and_differences(modulus: int) -> tuple[Int[Tensor, "a b"], Int[Tensor, "a b"]]:
    residues = torch.arange(modulus)
    return (residues[:, None] + residues) % modulus, (residues[:, None] - residues) % modulus


def mean_by_sum(logits: Float[Tensor, "a b token"]) -> Float[Tensor, "sum token"]:
    """The mean over the pairs with each sum. It holds exactly the terms (k, k) of the transform over (a, b)."""
    total = torch.zeros(logits.shape[1:], dtype=torch.float64)
    for a, row in enumerate(logits):
        total += row.roll(a, 0)
    return total / len(logits)


def waves_of_sum(by_sum: Float[Tensor, "sum token"], frequencies: Sequence[int]) -> Float[Tensor, "a b token"]:
    """The terms (k, k) and (−k, −k) of the logits' transform over (a, b), for these frequencies."""
    sums, _ = sums_and_differences(len(by_sum))
    return band_limited(by_sum.T, list(frequencies)).T.float()[sums]


def waves_of_answer(logits: Float[Tensor, "a b token"], frequencies: Sequence[int]) -> Float[Tensor, "a b token"]:
    """These frequencies of the logits along the answer axis. Tokens that are no residue have no part in them."""
    waves, modulus = torch.zeros_like(logits), len(logits)
    waves[..., :modulus] = band_limited(logits[..., :modulus], list(frequencies))
    return waves


def by_sum_and_difference(grid: Float[Tensor, "a b"]) -> Float[Tensor, "sum difference"]:
    """The same values laid out by (a + b, a − b). That is one to one only for an odd modulus."""
    return torch.zeros_like(grid).index_put_(sums_and_differences(len(grid)), grid)


def distance_irrelevance(right_logits: Float[Tensor, "a b"]) -> float:
    """Near 0 if the right answer's logit is a function of a − b, and near 1 if it does not depend on it."""
    laid_out = by_sum_and_difference(right_logits.double())
    if laid_out.var() <= _FLAT * laid_out.square().mean():
        return math.nan
    return float(laid_out.std(0, correction=0).mean() / laid_out.std(correction=0))


def circularity(embedding: Float[Tensor, "number width"]) -> float:
    """How nearly each of the first principal components is one pure wave over the numbers."""
    scores, sizes, _ = torch.linalg.svd(embedding - embedding.mean(0), full_matrices=False)
    present = scores.T[sizes.square() > _FLAT * embedding.square().sum()][:PRINCIPAL_COMPONENTS]
    if not len(present):
        return math.nan
    return sum(float(frequency_shares(component[None]).max()) for component in present) / len(present)


def circle(embedding: Float[Tensor, "number width"], frequency: int) -> Float[Tensor, "number 2"]:
    """Each number's whole embedding, seen along the directions that hold this frequency's cosine and its sine."""
    coefficient = transform(embedding.T)[:, frequency - 1]
    return (embedding - embedding.mean(0)) @ normalize(torch.stack([coefficient.real, -coefficient.imag], 1), dim=0)


def algorithm_of(symmetricity: float, irrelevance: float, roundness: float) -> str:
    """The name that Zhong et al. 2023 would give it: "pizza", "clock" or "neither"."""
    if roundness > CIRCULAR and symmetricity > SYMMETRIC and irrelevance < IRRELEVANT:
        return "pizza"
    if roundness > CIRCULAR and symmetricity < SYMMETRIC and irrelevance > IRRELEVANT:
        return "clock"
    return "neither"


def line_sums(
    values: Float[Tensor, "pair unit"], rows: Int[Tensor, " pair"], modulus: int
) -> Float[Tensor, "4 p unit"]:
    """The sums of some pairs' values by a, by b, by a + b and by a − b. Batches of them add up."""
    a, b = rows // modulus, rows % modulus
    lines = (a, b, (a + b) % modulus, (a - b) % modulus)
    return torch.stack([values.new_zeros(modulus, values.shape[1]).index_add(0, line, values) for line in lines])


def unit_shares(lines: Float[Tensor, "4 p unit"], squares: Float[Tensor, " unit"]) -> Float[Tensor, "unit frequency"]:
    """The share of each unit's variance over the grid in each frequency's terms: in a, in b, and in both.

    Args:
        lines: The `line_sums` of all pairs.
        squares: Each unit's sum of squares. A unit that never varies gets NaN.
    """
    modulus = lines.shape[1]
    power = transform(lines.transpose(1, 2)).abs().square() / modulus
    if modulus % 2 == 0:
        power[3, :, -1] = 0  # The parity of a − b is that of a + b.
    variation = squares - lines[0].sum(0).square() / modulus**2
    return power.sum(0) / torch.where(variation > _FLAT * squares, variation, math.nan)[:, None]
