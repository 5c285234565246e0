"""What a checkpoint shows without any removal: early signs of an outlier, and whether it has learnt to use context."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.stats import ratio_columns
from mechfourier.outliers.massive.survey import kurtosis
from mechfourier.study import INTACT, Study

SIGN_COLUMNS = ["layer", "kurtosis", "dim", "ratio"]
LEAST_GAIN = 0.1
"""In nats. A smaller gain may come from better estimates of the frequencies, or from the position alone."""


def watch(study: Study, unigram: Float[Tensor, " vocab"] | None = None) -> dict[str, list[dict[str, Any]]]:
    """The "signs" in each block's output, and for a model that predicts tokens one row of "learning"."""
    squares = study.total(lambda batch: batch.stacked().double().square().sum(0), positions="all", label="Signs")
    if study.objective not in ("masked-LM", "next-token"):
        return {"signs": signs_of(squares), "learning": []}
    learnt = against_unigram(study, own_losses(study) if unigram is None else unigram)
    return {"signs": signs_of(squares), "learning": [learnt]}


def signs_of(squares: Float[Tensor, "layer d_model"]) -> list[dict[str, Any]]:
    """Each layer's kurtosis, its largest dimension, and that one's root mean square over the median dimension's."""
    sizes = squares.sqrt()
    largest, dims = sizes.max(-1)
    rows = zip(kurtosis(squares).tolist(), dims.tolist(), (largest / sizes.quantile(0.5, -1)).tolist(), strict=True)
    return [dict(zip(SIGN_COLUMNS, (layer, *row), strict=True)) for layer, row in enumerate(rows)]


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
