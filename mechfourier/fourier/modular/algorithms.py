"""Pizza or clock: the three measures of Zhong et al. 2023, on one model."""

import math
from typing import NamedTuple

from jaxtyping import Float
from scipy import stats
from torch import Tensor

from mechfourier.core.edit import Rewiring
from mechfourier.core.stats import LEVEL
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
    mean = float(cosines.mean())
    if count in (1, pairs.modulus):
        return Measure(mean)
    # Every pair is run, so the only error is that of sampling each one's logits.
    variance = float(cosines.var(1).mean()) * (1 - count / pairs.modulus) / cosines.numel()
    low, high = mean + stats.norm.ppf([LEVEL / 2, 1 - LEVEL / 2]) * math.sqrt(variance)
    return Measure(mean, "", float(low), float(high))


def _unless_flat(value: float, what: str) -> Measure:
    return Measure(note=f"Does not apply: the {what} never varies.") if math.isnan(value) else Measure(value)


def right_logits(logits: Tensor, pairs: Pairs) -> Float[Tensor, "a b"]:
    return logits.gather(-1, pairs.answers.clamp(min=0)[..., None])[..., 0]
