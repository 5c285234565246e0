"""Whether a language model has learnt more than how often each token occurs."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.stats import ratio_columns
from mechfourier.study import INTACT, Study

LEAST_GAIN = 0.1
"""In nats. A smaller gain may come from better estimates of the frequencies, or from the position alone."""


def unigram_losses(counts: Float[Tensor, " vocab"]) -> Float[Tensor, " vocab"]:
    """Each token's loss if it is predicted by its frequency.

    As Good and Turing have it, the tokens that never occur are together as likely as those that occur once.
    """
    counts, unseen = counts.double(), counts == 0
    counts = torch.where(unseen, (counts == 1).sum().clamp(min=1) / unseen.sum(), counts)
    return -(counts / counts.sum()).log()


def own_losses(study: Study) -> Float[Tensor, " vocab"]:
    """The same by the frequencies in these very pieces. Their mean is the entropy, which no fixed guess can beat."""
    if study.objective == "next-token":
        targets = [token for piece in study.token_ids for token in piece[1:]]
    else:
        tokenizer = study.parts.tokenizer
        special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        targets = [token for piece in study.token_ids for token in piece if token not in special]
    counts = torch.tensor(targets).bincount(minlength=study.parts.vocab_size).double()
    return -(counts.clamp(min=1) / counts.sum()).log()


def against_unigram(study: Study, losses: Float[Tensor, " vocab"]) -> dict[str, float | bool]:
    """The model's `loss` beside the `unigram_loss` of the same tokens, and the `gain` with its paired interval."""
    observe = {"unigram": lambda _logits, targets: losses[targets.cpu()]}
    scores = study.weigh({}, observe=observe, label="Unigram loss").scores[INTACT]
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
