"""The final logits over the number space, and the waves in them that track the answer."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechfourier.core.stats import LEVEL
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.significance import tracking_p_values
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.transform import phases, transform

_LEAST_TRACKING = 0.5
_LEAST_SHARE = 0.01
"""A wave must have this share of the strongest one's amplitude, since rounding errors can track the answer too."""


def final_logits(space: NumberSpace, problems: ProblemSet) -> Float[Tensor, "problem number"]:
    last = problems.backend.last_residual

    def work(batch: PromptBatch) -> Tally:
        residual = batch.run(points=[last], logits=False).states[last]
        return Tally(rows={"logits": space.residual_logits(residual)[:, : space.size]})

    return problems.total(work, "Final logits").rows["logits"]


def places_of(space: NumberSpace, problems: ProblemSet) -> tuple[Int[Tensor, " problem"], Bool[Tensor, " problem"]]:
    """Each target's place in the transform's window, and whether it is a single token that lies inside."""
    places = torch.tensor(problems.targets) - space.start
    is_single = torch.tensor([len(answer) == 1 for answer in problems.answer_ids])
    return places, is_single & (places >= 0) & (places < space.size)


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
