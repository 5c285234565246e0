"""Pizza or clock: the three measures of Zhong et al. 2023, on one model."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Rewiring
from mechfourier.core.stats import ratio_interval
from mechfourier.engine.answers import COMPETENT
from mechfourier.fourier.modular import measures
from mechfourier.fourier.modular.pairs import Pairs
from mechfourier.fourier.modular.readings import gradient_cosines
from mechfourier.models.backends import Backend
from mechfourier.models.record import active_changes


class Measure(NamedTuple):
    """One row of the table. A measure that does not apply has no value, and a note that says why."""

    value: float = math.nan
    note: str = ""
    value_low: float = math.nan
    value_high: float = math.nan


def algorithm_measures(
    backend: Backend, pairs: Pairs, logits: Float[Tensor, "a b token"], gradient_logits: int | None, seed: int
) -> dict[str, Measure]:
    """The three measures that tell a pizza from a clock."""
    if not pairs.is_addition:
        irrelevance = symmetricity = Measure(note="Does not apply: it is for addition.")
    else:
        symmetricity = _symmetricity(backend, pairs, min(gradient_logits or pairs.modulus, pairs.modulus), seed)
        irrelevance = Measure(note="Does not apply: it needs an odd modulus.")
        if pairs.modulus % 2:
            irrelevance = _unless_flat(measures.distance_irrelevance(right_logits(logits, pairs)), "right logit")
    roundness = measures.circularity(backend.token_vectors("embedding", range(pairs.modulus)))
    return {
        "distance_irrelevance": irrelevance,
        "gradient_symmetricity": symmetricity,
        "circularity": _unless_flat(roundness, "embedding"),
    }


def name_algorithm(found: dict[str, Measure], accuracy: float) -> str | None:
    values = [found[name].value for name in ("gradient_symmetricity", "distance_irrelevance", "circularity")]
    if accuracy < COMPETENT or any(map(math.isnan, values)):
        return None
    return measures.algorithm_of(*values)


def _symmetricity(backend: Backend, pairs: Pairs, count: int, seed: int) -> Measure:
    if any(isinstance(change, Rewiring) for change in active_changes(backend)):
        return Measure(note="Does not apply: a rounded model has no gradient.")
    cosines = gradient_cosines(backend, pairs, count, seed)
    mean, low, high = ratio_interval(cosines, torch.ones_like(cosines))
    return Measure(mean) if count == pairs.modulus else Measure(mean, "", low, high)


def _unless_flat(value: float, what: str) -> Measure:
    return Measure(note=f"Does not apply: the {what} never varies.") if math.isnan(value) else Measure(value)


def right_logits(logits: Tensor, pairs: Pairs) -> Float[Tensor, "a b"]:
    return logits.gather(-1, pairs.answers.clamp(min=0)[..., None])[..., 0]
