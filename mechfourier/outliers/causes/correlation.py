"""Correlations over all the tokens of a data set, from sums that take flat memory."""

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

_CONSTANT = 1e-11  # A variance this small, beside the mean square, is rounding.


def moments(
    first: Float[Tensor, "token layer a"], second: Float[Tensor, "token layer b"], subsets: Bool[Tensor, "set token"]
) -> dict[str, Tensor]:
    """The sums from which `pearson` correlates each of the first columns with each of the second, in some subsets."""
    first, second, weights = (own.cpu().double() for own in (first, second, subsets))
    products = [einsum(first[kept], second[kept], "token layer a, token layer b -> layer b a") for kept in subsets]
    sums = {"count": weights.sum(1), "products": torch.stack(products)}
    for name, values in {"first": first, "second": second}.items():
        powers = torch.stack([values, values.square()])
        sums[name] = einsum(powers, weights, "power token layer column, set token -> power set layer column")
    return sums


def pearson(sums: dict[str, Tensor]) -> Float[Tensor, "set layer b a"]:
    """The correlations, from summed `moments`. One is NaN where either column is constant."""
    count = sums["count"][:, None, None]

    def mean_and_spread(name: str) -> tuple[Tensor, Tensor]:
        mean, mean_square = sums[name] / count
        variance = mean_square - mean.square()
        return mean, variance.where(variance > _CONSTANT * mean_square, torch.nan).sqrt()

    (mean_a, spread_a), (mean_b, spread_b) = mean_and_spread("first"), mean_and_spread("second")
    covariance = sums["products"] / count[..., None] - mean_b[..., None] * mean_a[..., None, :]
    return covariance / (spread_b[..., None] * spread_a[..., None, :])


def with_and_without_special(ordinary: Bool[Tensor, " token"]) -> Bool[Tensor, "2 token"]:
    """The subsets for `special_tokens` False and True."""
    return torch.stack([ordinary, torch.ones_like(ordinary)])
