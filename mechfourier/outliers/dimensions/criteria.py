"""Related definitions of an outlier, all from the size of the hidden states."""

import pandas as pd
import torch

from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.outliers.causes.geometry import cosine_parts, direction_sums
from mechfourier.outliers.states import read_states, real_positions

_EMERGENT_SIZE, _EMERGENT_LAYERS, _EMERGENT_POSITIONS = 6, 0.25, 0.06
_MASSIVE_SIZE, _MASSIVE_RATIO = 100, 1000
_ANISOTROPIC = 0.05
"""A share of a mean cosine smaller than this would be a share of noise."""


def activation_criteria(samples: Samples) -> pd.DataFrame:
    """For each dimension of the blocks' outputs: `largest`, `emergent`, `massive` and `rogue_share`."""
    points = samples.backend.points(["resid"])

    def work(batch: SampleBatch) -> Tally:
        states = torch.stack(list(read_states(samples, batch, points).values()))
        real = real_positions(batch, states[0])
        sizes = states[:, real].abs()
        massive = torch.zeros(sizes.shape[-1], dtype=torch.bool)
        for own in sizes.split(real.sum(1).tolist(), dim=1):  # Against the median of the same sequence and layer.
            largest, median = own.amax(1), own.flatten(1).median(1, keepdim=True).values
            massive |= ((largest > _MASSIVE_SIZE) & (largest >= _MASSIVE_RATIO * median)).any(0)
        sums = direction_sums(states[:, real]) | {"positions": (sizes >= _EMERGENT_SIZE).any(0).sum(0)}
        return Tally(sums, {"largest": sizes.amax(1), "massive": massive})

    total = samples.total(work, "Hidden states")
    in_layers = (total.maxima["largest"] >= _EMERGENT_SIZE).double().mean(0) >= _EMERGENT_LAYERS
    parts = cosine_parts(total.sums)
    anisotropy = parts.sum(1, keepdim=True)
    columns = {
        "largest": total.maxima["largest"].amax(0),
        "emergent": in_layers & (total.sums["positions"] / total.sums["count"] >= _EMERGENT_POSITIONS),
        "massive": total.maxima["massive"],
        "rogue_share": torch.where(anisotropy >= _ANISOTROPIC, parts / anisotropy, 0).amax(0),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})
