"""Masked-language-model training that resumes exactly, and unembeds only the masked positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedTokenizerBase

from mechfourier.engine.sample_batch import MASKED_SHARE
from mechfourier.training.schemes import Sequences
from mechfourier.training.trainer import ResumingTrainer

_IGNORED = -100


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
        places = np.flatnonzero(self._is_ordinary[tokens])
        chosen = rng.permutation(places)[: max(1, round(MASKED_SHARE * len(places)))]
        labels = np.full_like(tokens, _IGNORED)
        labels[chosen] = tokens[chosen]
        # Of the chosen tokens, 80% are shown as the mask, 10% as a random token, and 10% as they are.
        lot = rng.random(len(chosen))
        random_tokens = rng.choice(self._ordinary, len(chosen))
        shown = tokens.copy()
        shown[chosen] = np.select([lot < 0.8, lot < 0.9], [self._mask_id, random_tokens], tokens[chosen])
        return {"input_ids": torch.from_numpy(shown), "labels": torch.from_numpy(labels)}


class MaskedTrainer(ResumingTrainer):
    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        masked = inputs["labels"] != _IGNORED
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][masked]):
            return cross_entropy(model(input_ids=inputs["input_ids"]).logits.float(), inputs["labels"][masked])
