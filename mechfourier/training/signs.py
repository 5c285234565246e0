"""Early signs of an outlier: how unevenly each layer's dimensions share its size. They prove nothing by themselves."""

from jaxtyping import Float
from torch import Tensor

from mechfourier.outliers.massive.survey import kurtosis
from mechfourier.study import Study

SIGN_COLUMNS = ["layer", "kurtosis", "dim", "ratio"]
Signs = list[dict[str, float]]
"""For each layer: its kurtosis, its largest dimension, and that one's root mean square over the median dimension's."""


def signs_of(squares: Float[Tensor, "layer d_model"]) -> Signs:
    """The signs, from each dimension's sum or mean of squares over some tokens."""
    sizes = squares.sqrt()
    largest, dims = sizes.max(-1)
    rows = zip(kurtosis(squares).tolist(), dims.tolist(), (largest / sizes.quantile(0.5, -1)).tolist(), strict=True)
    return [dict(zip(SIGN_COLUMNS, (layer, *row), strict=True)) for layer, row in enumerate(rows)]


def measure_signs(study: Study) -> Signs:
    """The signs in each block's output, over all the tokens of a study, unmasked."""
    return signs_of(study.total(lambda batch: batch.stacked().double().square().sum(0), positions="all", label="Signs"))
