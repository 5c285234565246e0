"""What damage is measured by: the data's own loss or, for a sentence encoder, the similarities between texts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mechfourier.core.errors import InputError, check_choice
from mechfourier.engine.dataset import Measures
from mechfourier.engine.losses import units
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.scoring import Scores
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, Evidence, Trial, evenly_spaced, weigh
from mechfourier.models.backends import Backend
from mechfourier.models.pooling import POOLINGS, saved_pooling
from mechfourier.outliers.states import FEWEST_TOKENS, count_predictions

FEWEST_EXAMPLES = 4
OF_TOKENS = ("masked-LM", "next-token")
_MOST_ANCHORS = 256
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Yardstick:
    """Scores trials by the data's own loss, or with a `pooling` by similarities."""

    pooling: str | None

    @classmethod
    def of(cls, backend: Backend, pooling: str | None) -> "Yardstick":
        """From a user's `pooling=`."""
        check_choice("pooling", pooling, ("auto", *POOLINGS, None))
        can_pool = backend.head == "none" and backend.modality == "text"
        if pooling == "auto":
            return cls(saved_pooling(backend) if can_pool else None)
        if pooling is not None and not can_pool:
            raise InputError(f"pooling= is for a model of text with no head, which {backend.name} is not.")
        return cls(pooling)

    def facts(self, samples: Samples) -> dict[str, Any]:
        if self.pooling is None:
            return samples.facts()
        return samples.facts() | {"objective": "similarity", "pooling": self.pooling}

    def weigh(
        self,
        samples: Samples,
        trials: Mapping[Any, Trial],
        description: str,
        control_examples: int | None = CONTROL_EXAMPLES,
    ) -> Evidence:
        if self.pooling is None:
            return weigh(samples, trials, description, control_examples=control_examples)
        if len(samples) < FEWEST_EXAMPLES:
            raise InputError(f"Similarities need at least {FEWEST_EXAMPLES} texts. Give more, or pass pooling=None.")
        pooled = weigh(samples, trials, description, control_examples=control_examples, observe=self._embeddings)
        return _by_similarity(pooled)

    def _embeddings(self, batch: SampleBatch, output: Tensor) -> Measures:
        states, owners = (x.cpu() for x in units(output, batch))
        texts = states.split(owners.bincount().tolist())
        if self.pooling == "mean":
            pooled = [own.mean(0) for own in texts]
        else:
            pooled = [own[0 if self.pooling == "first" else -1] for own in texts]
        return {"embedding": torch.stack(pooled)}


def can_be_tested(samples: Samples) -> bool:
    """Whether there is enough data for a rank among controls to mean anything."""
    if samples.objective in OF_TOKENS:
        return count_predictions(samples, FEWEST_TOKENS) >= FEWEST_TOKENS
    return len(samples) >= FEWEST_EXAMPLES


def _by_similarity(pooled: Evidence) -> Evidence:
    """The evidence scored again, from the embeddings. Every condition compares its texts with the same few."""
    anchors = [pooled.rows[place] for place in evenly_spaced(len(pooled.rows), _MOST_ANCHORS)]
    every_row = list(range(len(pooled.intact.loss)))
    before = _cosines(pooled.intact["embedding"], every_row, anchors)
    if (before - before.nanmean(1, keepdim=True)).nan_to_num().abs().max() < _ROUNDING:
        raise InputError("All the texts are equally similar, so there is nothing to damage. Give different texts.")

    def scored(scores: Scores, rows: list[int]) -> Scores:
        return similarity_scores(_cosines(scores["embedding"], rows, anchors), before[rows])

    draws = {
        name: {kind: [scored(draw, pooled.rows) for draw in own] for kind, own in controls.items()}
        for name, controls in pooled.draws.items()
    }
    scores = {name: scored(own, every_row) for name, own in pooled.scores.items()}
    # In half precision the draws are ranked beside a second run of the real conditions, which rounds as they do.
    rescored = {name: scored(own, pooled.rows) for name, own in pooled.rescored.items()}
    return replace(pooled, intact=scored(pooled.intact, every_row), scores=scores, draws=draws, rescored=rescored)


def _cosines(
    embeddings: Float[Tensor, "row width"], rows: list[int], anchors: list[int]
) -> Float[Tensor, "row anchor"]:
    """Each text's cosine with each anchor, and NaN with itself. `rows` says which texts the embeddings are."""
    directions = normalize(embeddings.double(), dim=1)
    is_itself = torch.tensor(rows)[:, None] == torch.tensor(anchors)
    return (directions @ directions[is_itself.int().argmax(0)].T).masked_fill(is_itself, torch.nan)


def similarity_scores(after: Float[Tensor, "row anchor"], before: Float[Tensor, "row anchor"]) -> Scores:
    """A text's loss is 1 less the correlation of its cosines with what they were, and a hit keeps its nearest text.

    A dimension that only shifts or scales every cosine changes no search result, and so costs nothing here.
    """

    def standardised(cosines: Tensor) -> Tensor:
        return normalize((cosines - cosines.nanmean(1, keepdim=True)).nan_to_num(), dim=1, eps=_ROUNDING)

    loss = (1 - (standardised(after) * standardised(before)).sum(1)).round(decimals=12).clamp(min=0)
    hits = after.nan_to_num(-2).argmax(1) == before.nan_to_num(-2).argmax(1)
    return Scores(loss, torch.ones_like(loss), hits.double(), torch.ones_like(loss))
