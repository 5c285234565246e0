"""The final logits over the number space, and the waves in them that track the answer."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.stats import LEVEL
from mechfourier.fourier.significance import tracking_p_values
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.transform import phases, transform
from mechfourier.study import Batch, Study, Tally

_LEAST_TRACKING = 0.5
_LEAST_SHARE = 0.01
"""A wave must have this share of the strongest one's amplitude, since rounding errors can track the answer too."""


def final_logits(study: Study, space: NumberSpace) -> Float[Tensor, "problem number"]:
    last = study.parts.last_residual

    def work(batch: Batch) -> Tally:
        return Tally(rows={"logits": space.residual_logits(batch[last])[:, : space.size]})

    return study.total(work, sites=[last], label="Final logits").rows["logits"]


def answered_inside(
    study: Study, space: NumberSpace
) -> tuple[Float[Tensor, "problem number"], Int[Tensor, " problem"]]:
    """The final logits of the problems whose answer is one token in the transform's window, and that answer's place."""
    places, inside = space.places(study.answers)
    inside &= torch.tensor([len(answer) == 1 for answer in study.answer_ids])
    return final_logits(study, space)[inside], places[inside]


def tracking_waves(logits: Float[Tensor, "problem number"], places: Int[Tensor, " problem"]) -> list[int]:
    """The components whose coefficient turns with the answer, by the amplitude that does so, largest first.

    What all problems share is taken off first, so a constant never counts. No wave has to be a peak.
    """
    if len(logits) < 3:
        return []
    coefficients, turns = transform(logits.double()), phases(places.double(), logits.shape[1])
    floor = 1e-5 * coefficients.abs().max()
    coefficients, turns = coefficients - coefficients.mean(0), turns - turns.mean(0)
    varying, answers_vary = (x.abs().square().mean(0).sqrt() for x in (coefficients, turns))
    amplitude = torch.where(answers_vary > 1e-5, (coefficients * turns).mean(0).abs() / answers_vary, 0)
    tracking = (amplitude / varying).nan_to_num(0).clamp(max=1)
    by_chance = len(tracking) * tracking_p_values(tracking, len(logits))
    amplitude = torch.where((tracking >= _LEAST_TRACKING) & (by_chance <= LEVEL), amplitude, 0)
    least = max(floor, _LEAST_SHARE * amplitude.max())
    return [index + 1 for index in amplitude.argsort(descending=True).tolist() if amplitude[index] > least]
