"""An edit that gives some neurons values which were worked out for each problem."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Edit, Owners, Point


def replacement(neurons: pd.DataFrame, values: Float[Tensor, "problem neuron"]) -> Edit:
    """Gives these neurons, in each problem, its row of `values`."""
    layers, units = torch.tensor(neurons.to_numpy()).T

    def put(x: Tensor, point: Point, owners: Owners) -> Tensor:
        here = layers == point.layer
        return x.index_copy(-1, units[here].to(x.device), values[owners.examples.cpu()][:, here].to(x))

    points = tuple(Point("neuron", layer) for layer in layers.unique().tolist())
    return Edit(points, put, "last", "neurons at given values", examples=len(values))
