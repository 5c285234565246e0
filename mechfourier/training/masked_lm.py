"""Masked-language-model training that resumes exactly, and unembeds only the masked positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mechfourier.engine.samples import MASKED_SHARE
from mechfourier.training.schemes import Sequences
from mechfourier.training.trainer import ResumingTrainer

IGNORED = -100


def choose_targets(is_ordinary: np.ndarray, rng: np.random.Generator, share: float = MASKED_SHARE) -> np.ndarray:
    """The places in one sequence whose tokens are to be predicted."""
    places = np.flatnonzero(is_ordinary)
    return rng.permutation(places)[: max(1, round(share * len(places)))]


def masked_loss(model: PreTrainedModel, shown: Tensor, labels: Tensor, wrapped: nn.Module | None = None) -> Tensor:
    """The mean loss of the labelled positions. `wrapped` is the model as several processes share it, if they do."""
    masked = labels != IGNORED
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][masked]):
        return cross_entropy((wrapped or model)(input_ids=shown).logits.float(), labels[masked])


class MaskedDraws(torch.utils.data.Dataset):
    """Random sequences with BERT's masking. Draw i depends on the seed and i alone, so a resumed run sees the same."""

    def __init__(
        self, sequences: Sequences | Sequence[np.ndarray], tokenizer: PreTrainedTokenizerBase, draws: int, seed: int
    ) -> None:
        self._sequences, self._draws, self._seed = sequences, draws, seed
        self._mask_id = tokenizer.mask_token_id
        self._is_ordinary = ~np.isin(np.arange(len(tokenizer)), tokenizer.all_special_ids)
        self._ordinary = np.flatnonzero(self._is_ordinary)

    def __len__(self) -> int:
        return self._draws

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self._seed, index, 1])
        tokens = self._sequences[int(rng.integers(len(self._sequences)))]
        chosen = choose_targets(self._is_ordinary[tokens], rng)
        labels = np.full_like(tokens, IGNORED)
        labels[chosen] = tokens[chosen]
        # Of the chosen tokens, 80% are shown as the mask, 10% as a random token, and 10% as they are.
        lot = rng.random(len(chosen))
        random_tokens = rng.choice(self._ordinary, len(chosen))
        shown = tokens.copy()
        shown[chosen] = np.select([lot < 0.8, lot < 0.9], [self._mask_id, random_tokens], tokens[chosen])
        return {"input_ids": torch.from_numpy(shown), "labels": torch.from_numpy(labels)}


class MaskedTrainer(ResumingTrainer):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.model_accepts_loss_kwargs = False  # The loss is already a mean over its batch.

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        return masked_loss(self.model, inputs["input_ids"], inputs["labels"], model)
