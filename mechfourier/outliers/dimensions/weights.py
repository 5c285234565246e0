"""The published rules that look for outliers in the norms' weights alone."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Sites
from mechfourier.core.errors import InputError, check_at_least
from mechfourier.core.reading import Glossary
from mechfourier.core.result import Result, provenance
from mechfourier.core.tables import long_table
from mechfourier.core.verdicts import listed
from mechfourier.outliers.dimensions.zeroing import by_layer, removal_points, sites_of
from mechfourier.plots import dimensions
from mechfourier.study import Study

WEIGHT_RULES: Glossary = {
    "both_layers": ("count", "In how many layers both its gain and its bias lie far from the others."),
    "both_rule": ("label", "Whether gain and bias both lie far out in at least half the layers (Kovaleva et al.)."),
    "either_layers": ("count", "In how many layers its gain or its bias lies far from the others."),
    "either_rule": ("label", "Whether gain or bias lies far out in more than three layers (Puccetti et al.)."),
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NormWeights(Result):
    """The `gain` and `bias` of each block's last norm by `layer` and `dim`, also in the layer's standard deviations.

    Attributes:
        rules: For each dimension, the layers in which both or either lie beyond the threshold, and the two verdicts.
    """

    title = "Gains and biases"
    glossary: ClassVar = WEIGHT_RULES

    rules: pd.DataFrame

    def summary(self) -> str:
        both, either = (listed(self.overview().query(rule)["dim"]) or "none" for rule in ("both_rule", "either_rule"))
        return (
            f"Dimensions whose gain and bias both lie beyond {self.provenance['sigma']:g}σ in half the layers: {both}. "
            f"Where either does in more than three: {either}. Weights alone do not show that a dimension matters."
        )

    def overview(self) -> pd.DataFrame:
        """The dimensions that pass either rule."""
        passing = self.rules.query("both_rule or either_rule")
        return passing.sort_values(["both_layers", "either_layers"], ascending=False)

    def figure(self) -> Figure:
        return dimensions.weight_map(self.table, self.overview()["dim"].head(6).tolist(), title=self.title)


def deviations(weights: Float[Tensor, "layer d_model"]) -> Float[Tensor, "layer d_model"]:
    """Each weight in standard deviations from its layer's mean. A layer of equal weights has no outlier."""
    return ((weights - weights.mean(1, keepdim=True)) / weights.std(1, keepdim=True)).nan_to_num(0)


def norm_weights(model: Any, *, sigma: float = 3.0, norms: Sites | None = None) -> NormWeights:
    """Find the dimensions whose gain or bias in the norms is unusual, by two published rules.

    Kovaleva et al. want gain and bias beyond `sigma` in at least half the layers; Puccetti et al.'s code wants either
    in more than three. A norm with no bias can pass only the second.

    Args:
        model: A TransformerLens model with unfolded weights.
        sigma: A weight is unusual beyond this many standard deviations of its layer's weights.
        norms: The norms to examine, with the choices and the default of `zero_dims`. Each block is judged by the last
            of them.
    """
    check_at_least("sigma", sigma, 0)
    parts = Study(model).parts
    points = removal_points(parts, norms=norms)
    in_blocks = [point for point in points if point.layer is not None]
    last_norm = {layer: max(own) for layer, own in by_layer(parts, in_blocks or points).items()}
    found = [parts.norm(point) for point in last_norm.values()]
    gain, bias = torch.stack([norm.gain for norm in found]), torch.stack([norm.bias for norm in found])
    for layer, weights in zip(last_norm, gain + bias, strict=True):
        if not weights.isfinite().all():
            raise InputError(f"{parts.name} has a gain or bias that is not finite (NaN or infinity) in layer {layer}.")
    columns = {"gain": gain, "bias": bias, "gain_sigmas": deviations(gain), "bias_sigmas": deviations(bias)}
    odd_gain, odd_bias = columns["gain_sigmas"].abs() > sigma, columns["bias_sigmas"].abs() > sigma
    both, either = (odd_gain & odd_bias).sum(0).numpy(), (odd_gain | odd_bias).sum(0).numpy()
    dims = pd.DataFrame({"dim": range(parts.d_model)})
    return NormWeights(
        table=long_table({"layer": list(last_norm), "dim": range(parts.d_model)}, **columns),
        rules=dims.assign(
            both_layers=both, both_rule=2 * both >= len(last_norm), either_layers=either, either_rule=either > 3
        ),
        provenance=provenance(model=parts.name, sigma=sigma, norms=sites_of(list(last_norm.values()))),
    )
