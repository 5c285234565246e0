"""The published rules that look for outliers in the norms' weights alone."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.result import Result, provenance
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import removal_points
from mechfourier.plots import dimensions


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NormWeights(Result):
    """The `gain` and `bias` of each block's last norm by `layer` and `dim`, also in the layer's standard deviations.

    Attributes:
        rules: For each dimension, the layers in which both or either lie beyond the threshold, and the two verdicts.
    """

    title = "Gains and biases"

    rules: pd.DataFrame

    def summary(self) -> str:
        both, either = (self.overview().query(rule)["dim"].tolist() for rule in ("both_rule", "either_rule"))
        return (
            f"Beyond {self.provenance['sigma']:g}σ: gain and bias in half the layers, {both or 'none'}; "
            f"either in more than three, {either or 'none'}. Weights alone do not show that a dimension matters."
        )

    def overview(self) -> pd.DataFrame:
        """The dimensions that pass either rule."""
        return self.rules.query("both_rule or either_rule").sort_values(
            ["both_layers", "either_layers"], ascending=False
        )

    def figure(self) -> Figure:
        return dimensions.weight_map(self.table, self.overview()["dim"].head(6).tolist(), title=self.title)


def deviations(weights: Float[Tensor, "layer d_model"]) -> Float[Tensor, "layer d_model"]:
    """Each weight in standard deviations from its layer's mean. A layer of equal weights has no outlier."""
    return ((weights - weights.mean(1, keepdim=True)) / weights.std(1, keepdim=True)).nan_to_num(0)


def norm_weights(model: Any, *, sigma: float = 3.0) -> NormWeights:
    """Apply both weight rules.

    Kovaleva et al. want gain and bias beyond `sigma` in at least half the layers; Puccetti et al.'s code wants either
    in more than three. A norm with no bias can pass only the second.
    """
    backend = backend_of(model)
    last_norm = {point.layer: point for point in removal_points(backend, backend.layers())}
    norms = [backend.norm(point) for point in last_norm.values()]
    gain, bias = torch.stack([norm.gain for norm in norms]), torch.stack([norm.bias for norm in norms])
    columns = {"gain": gain, "bias": bias, "gain_sigmas": deviations(gain), "bias_sigmas": deviations(bias)}
    odd_gain, odd_bias = columns["gain_sigmas"].abs() > sigma, columns["bias_sigmas"].abs() > sigma
    both, either = (odd_gain & odd_bias).sum(0).numpy(), (odd_gain | odd_bias).sum(0).numpy()
    dims = pd.DataFrame({"dim": range(backend.d_model)})
    table = pd.DataFrame({"layer": list(last_norm)}).merge(dims, how="cross")
    return NormWeights(
        table=table.assign(**{name: values.flatten().numpy() for name, values in columns.items()}),
        rules=dims.assign(
            both_layers=both, both_rule=2 * both >= backend.n_layers, either_layers=either, either_rule=either > 3
        ),
        provenance=provenance(model=backend.name, sigma=sigma),
    )
