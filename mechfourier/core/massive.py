"""Which values of the residual stream are massive (Sun et al. 2024)."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechfourier.core.errors import check_at_least

SIZE, RATIO = 100.0, 1000.0


@dataclass(frozen=True)
class MassiveRule:
    """A value is massive above `size`, and above `ratio` times the median magnitude in its layer and sequence."""

    size: float = SIZE
    ratio: float = RATIO

    def __post_init__(self) -> None:
        check_at_least("size", self.size, 0)
        check_at_least("ratio", self.ratio, 10)  # Below this, ordinary values would fill the table.

    def limits(self, medians: Tensor) -> Tensor:
        return (self.ratio * medians).clamp(min=self.size)


def median_sizes(stream: Float[Tensor, "layer pos d_model"]) -> Float[Tensor, " layer"]:
    sizes = stream.abs().flatten(1).cpu().numpy()
    middle = (sizes.shape[1] - 1) // 2
    return torch.tensor(np.partition(sizes, middle)[:, middle], device=stream.device)  # Seven times as fast as torch.


def massive_tokens(stream: Float[Tensor, "layer pos d_model"]) -> Bool[Tensor, " pos"]:
    """The tokens of one sequence that hold a massive value in any layer, by the usual rule."""
    return (stream.abs().amax(2) > MassiveRule().limits(median_sizes(stream))[:, None]).any(0)
