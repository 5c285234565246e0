"""Linear maps that remove or turn a few directions and leave the rest alone."""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.memo import by_content

_ROUNDING = 1e-7
"""Weights have no more than fp32's precision, so anything weaker than this is rounding, not a direction."""


@dataclass(frozen=True)
class LowRankMap:
    """`x - (x @ reads) @ writes`, or the second term alone if it is `complete`."""

    reads: Float[Tensor, "width rank"]
    writes: Float[Tensor, "rank width"]
    complete: bool = False
    _placed: dict[Any, "LowRankMap"] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __call__(self, x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        part = (x @ self.reads) @ self.writes
        return part if self.complete else x - part

    def to(self, like: Tensor) -> "LowRankMap":
        """The map on the device and in the precision of `like`. Edits that share a map share this copy too."""
        key = like.device, like.dtype
        if key not in self._placed:
            with torch.inference_mode(False):  # So that the same map can be differentiated later.
                self._placed[key] = LowRankMap(self.reads.to(like), self.writes.to(like), self.complete)
        return self._placed[key]

    def change_in(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "width row"]:
        """By how much `rows @ x` falls, for x along each axis."""
        part = self.reads @ (self.writes @ rows.T)
        return rows.T - part if self.complete else part

    @property
    def is_orthogonal(self) -> bool:
        """Whether it writes along the directions that it reads, as the nearest-point projections do."""
        return torch.equal(self.reads.T, self.writes)

    @property
    def width(self) -> int:
        return len(self.reads)

    @property
    def rank(self) -> int:
        """How many directions it changes."""
        return self.width - len(self.writes) if self.complete else len(self.writes)


@by_content
def _split_space(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal bases of the rows' span, and of its complement if that is the thinner."""
    if len(rows) > rows.shape[1]:  # The triangle has the same span and strengths, and is only as tall as it is wide.
        rows = torch.linalg.qr(rows, mode="r").R
    count, width = rows.shape
    basis, triangle = torch.linalg.qr(rows.T, mode="complete" if 2 * count > width else "reduced")
    strengths = torch.linalg.svdvals(triangle[:count])
    rank = int((strengths > _ROUNDING * strengths[0]).sum())
    if rank < count:  # QR is several times as fast, but cannot leave dependent rows out.
        basis = torch.linalg.svd(rows, full_matrices=2 * count > width).Vh.T
    return basis[:, :rank], basis[:, rank:]


def span(rows: Float[Tensor, "row width"]) -> Float[Tensor, "width rank"]:
    """An orthonormal basis of what the rows can see."""
    return _split_space(rows)[0]


def null_projection(rows: Float[Tensor, "row width"]) -> LowRankMap:
    """Maps x to the nearest y with `rows @ y = 0`, through whichever factor is thinner."""
    seen, unseen = _split_space(rows)
    if 2 * seen.shape[1] > rows.shape[1]:
        return LowRankMap(unseen, unseen.T, complete=True)
    return LowRankMap(seen, seen.T)


def holding(rows: Float[Tensor, "row width"], held: Float[Tensor, "held width"]) -> Float[Tensor, "row width"]:
    """For each row, the shortest vector that raises its reading by 1, and leaves the others' and `held`'s alone."""
    return torch.linalg.pinv(_outside(rows.T, held), rtol=_ROUNDING)


def sparing(
    rows: Float[Tensor, "row width"], others: Float[Tensor, "other width"], penalty: float
) -> Float[Tensor, "row width"]:
    """As `holding`, for too many `others` to hold: each vector v has the least `|v|² + penalty * |others @ v|²`."""
    strengths, axes = _principal_axes(others)
    along = rows @ axes.T
    cheap = rows - along @ axes + (along / (1 + penalty * strengths.square())) @ axes
    basis = span(cheap)
    return torch.linalg.pinv(rows @ basis, rtol=_ROUNDING).T @ basis.T


@by_content
def _principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    return torch.linalg.svd(rows, full_matrices=False)[1:]


def separation(rows: Float[Tensor, "row width"], held: Float[Tensor, "held width"]) -> float:
    """The sine of the smallest angle between two spans. Holding one lengthens the other's removal by up to 1 / this."""
    return float(torch.linalg.svdvals(_outside(span(rows), held)).min()) if rows.any() else 1.0


def _outside(basis: Tensor, rows: Tensor) -> Tensor:
    seen = span(rows)
    return basis - seen @ (seen.T @ basis)


def random_projection(width: int, rank: int, generator: torch.Generator) -> LowRankMap:
    """Removes `rank` directions, drawn uniformly."""
    thinner = min(rank, width - rank)
    basis = torch.linalg.qr(torch.randn(width, thinner, dtype=torch.float64, generator=generator)).Q
    return LowRankMap(basis, basis.T, complete=thinner < rank)


def randomly_placed(linear: LowRankMap, generator: torch.Generator) -> LowRankMap:
    """The same map in directions that are drawn uniformly, so that it changes a random vector by as much."""
    if linear.is_orthogonal:
        return random_projection(linear.width, linear.rank, generator)
    own = span(torch.cat([linear.reads.T, linear.writes]))
    other = torch.linalg.qr(torch.randn(own.shape, dtype=torch.float64, generator=generator)).Q
    return LowRankMap(other @ (own.T @ linear.reads), (linear.writes @ own) @ other.T)


def turned(
    rows: Float[Tensor, "component 2 width"], angles: Float[Tensor, " component"]
) -> Float[Tensor, "component 2 width"]:
    """The rows that read each component's coefficient times `exp(i·angle)`."""
    real, imaginary = rows.unbind(1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], dim=1)
