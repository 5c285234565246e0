"""What damage is measured by: the data's own loss or, for a sentence encoder, the similarities between texts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize
from transformers.utils import cached_file

from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.stats import evenly_spaced
from mechfourier.study import Evidence, Parts, Scores, Study

FEWEST_EXAMPLES = 4
_POOLINGS = {"mean": "pooling_mode_mean_tokens", "first": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}
"""Each with its key in the settings that sentence-transformers saves."""
_MOST_ANCHORS = 256
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Yardstick:
    """Scores conditions by the data's own loss, or with a `pooling` by similarities."""

    pooling: str | None

    @classmethod
    def of(cls, parts: Parts, pooling: str | None) -> "Yardstick":
        """From a user's `pooling=`."""
        check_choice("pooling", pooling, ("auto", *_POOLINGS, None))
        can_pool = parts.head == "none" and parts.modality == "text"
        if pooling == "auto":
            return cls(_saved_pooling(parts.config.name_or_path) if can_pool else None)
        if pooling is not None and not can_pool:
            raise InputError(f"pooling= is for a model of text with no head, which {parts.name} is not.")
        return cls(pooling)

    @property
    def facts(self) -> dict[str, Any]:
        return {} if self.pooling is None else {"objective": "similarity", "pooling": self.pooling}

    def weigh(self, study: Study, conditions: Mapping[Any, Any], **options: Any) -> Evidence:
        if self.pooling is None:
            return study.weigh(conditions, **options)
        if len(study) < FEWEST_EXAMPLES:
            raise InputError(f"Similarities need at least {FEWEST_EXAMPLES} texts. Give more, or pass pooling=None.")
        evidence = study.weigh(conditions, observe={"embedding": self._pooled}, derive=_by_similarity, **options)
        return replace(evidence, provenance=evidence.provenance | self.facts)

    def _pooled(self, states: Tensor, _targets: Tensor, positions: Tensor) -> Tensor:
        """The tokens' states that add up to their text's embedding, and zero for the others."""
        if self.pooling == "mean":
            return states
        is_first = (positions == 0).to(states.device)
        return states * (is_first if self.pooling == "first" else is_first.roll(-1))[:, None]


def _saved_pooling(source: str) -> str | None:
    """The pooling that a checkpoint was saved with by sentence-transformers, if it was and we know that kind."""
    try:
        path = source and cached_file(source, "1_Pooling/config.json")
    except OSError:  # Most checkpoints have no such file.
        return None
    settings = json.loads(Path(path).read_bytes()) if path else {}
    return next((name for name, key in _POOLINGS.items() if settings.get(key)), None)


def _by_similarity(_name: Any, scores: Scores, intact: Scores) -> dict[str, Tensor]:
    """A text's loss is 1 less the correlation of its cosines with what they were, and a hit keeps its nearest text.

    A dimension that only shifts or scales every cosine changes no search result, and so costs nothing here.
    """
    after, before = _centred_cosines(scores["embedding"]), _centred_cosines(intact["embedding"])
    if before.nan_to_num().abs().max() < _ROUNDING:
        raise InputError("All the texts are equally similar, so there is nothing to damage. Give different texts.")
    correlation = (normalize(after.nan_to_num(), eps=_ROUNDING) * normalize(before.nan_to_num(), eps=_ROUNDING)).sum(1)
    hits, ones = after.nan_to_num(-2).argmax(1) == before.nan_to_num(-2).argmax(1), torch.ones_like(correlation)
    loss = (1 - correlation).round(decimals=12).clamp(min=0)
    return {"loss": loss, "count": ones, "hits": hits.double(), "trials": ones}


def _centred_cosines(embeddings: Float[Tensor, "row width"]) -> Float[Tensor, "row anchor"]:
    """Each text's cosines with some evenly spaced ones, less their mean. Its cosine with itself is NaN."""
    directions, anchors = normalize(embeddings), torch.tensor(evenly_spaced(len(embeddings), _MOST_ANCHORS))
    is_itself = torch.arange(len(embeddings))[:, None] == anchors
    cosines = (directions @ directions[anchors].T).masked_fill(is_itself, torch.nan)
    return cosines - cosines.nanmean(1, keepdim=True)
