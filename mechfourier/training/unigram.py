"""Whether a language model has learnt more than how often each token occurs."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.stats import ratio_columns
from mechfourier.engine.dataset import Measures
from mechfourier.engine.losses import per_sample
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.scoring import INTACT, score

LEAST_GAIN = 0.1
"""In nats. A smaller gain may come from better estimates of the frequencies, or from the position alone."""


def unigram_losses(counts: Float[Tensor, " vocab"]) -> Float[Tensor, " vocab"]:
    """Each token's loss if it is predicted by its frequency.

    As Good and Turing have it, the tokens that never occur are together as likely as those that occur once.
    """
    counts, unseen = counts.double(), counts == 0
    counts = torch.where(unseen, (counts == 1).sum().clamp(min=1) / unseen.sum(), counts)
    return -(counts / counts.sum()).log()


def own_losses(samples: Samples) -> Float[Tensor, " vocab"]:
    """The same by the frequencies in these very pieces. Their mean is the entropy, which no fixed guess can beat."""
    if samples.objective == "next-token":
        targets = torch.from_numpy(np.concatenate([piece.ids[1:] for piece in samples.pieces])).long()
    else:
        ids = torch.from_numpy(np.concatenate([piece.ids for piece in samples.pieces])).long()
        targets = ids[~torch.isin(ids, samples.special)]
    counts = targets.bincount(minlength=samples.backend.vocab_size).double()
    return -(counts.clamp(min=1) / counts.sum()).log()


def against_unigram(samples: Samples, losses: Float[Tensor, " vocab"]) -> dict[str, float | bool]:
    """The model's `loss` beside the `unigram_loss` of the same tokens, and the `gain` with its paired interval."""

    def observe(batch: SampleBatch, _logits: Tensor) -> Measures:
        assert batch.inputs.scored is not None
        return {"unigram": per_sample(losses[batch.targets], batch.inputs.scored.nonzero()[:, 0], batch)}

    scores = score(samples, {INTACT: []}, "Unigram loss", observe)[INTACT]
    gain = ratio_columns("gain", scores["unigram"] - scores.loss, scores.count)
    return {
        "loss": scores.mean_loss,
        "unigram_loss": float(scores["unigram"].sum() / scores.count.sum()),
        **gain,
        "uses_context": gain["gain_low"] > LEAST_GAIN,
    }


def learning_verdict(row: Mapping[str, float]) -> str:
    """What `against_unigram` found, to follow the model's name in a sentence."""
    verb = "has learnt more than" if row["uses_context"] else "is not clearly better than"
    return f"{verb} token frequencies, which give a loss of {row['unigram_loss']:.2f}"
