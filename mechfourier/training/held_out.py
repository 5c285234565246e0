"""Following the loss and the early signs on fixed held-out sequences, while a masked model trains."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from mechfourier.core.errors import InputError
from mechfourier.training.masked_lm import IGNORED, choose_targets, masked_loss
from mechfourier.training.signs import signs_of

HELD_OUT_TOKENS = 8192


class HeldOut:
    """Evenly spaced sequences of some texts, with the same masks for every step, scheme and seed.

    Args:
        texts: They are joined, and cut as CHUNK cuts a corpus.
        tokenizer: The model's.
        length: Tokens in a sequence.

    Attributes:
        tokens: The sequences, unmasked.
        labels: The same, with all but the masked tokens ignored.
    """

    def __init__(self, texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        stream = np.fromiter(chain(*tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]), int)
        body = max(1, min(length - 2, len(stream)))
        bodies = stream[: len(stream) // body * body].reshape(-1, body)
        bodies = bodies[~np.isin(bodies, tokenizer.all_special_ids).all(1)]
        if not len(bodies):
            raise InputError("The held-out texts hold no token of the vocabulary. Use a tokenizer that fits them.")
        count = min(len(bodies), max(1, HELD_OUT_TOKENS // length))
        bodies = bodies[np.arange(count) * len(bodies) // count]
        tokens = np.stack([[tokenizer.cls_token_id, *row, tokenizer.sep_token_id] for row in bodies])
        labels, rng = np.full_like(tokens, IGNORED), np.random.default_rng(0)
        for row, is_ordinary in enumerate(~np.isin(tokens, tokenizer.all_special_ids)):
            chosen = choose_targets(is_ordinary, rng)
            labels[row, chosen] = tokens[row, chosen]
        self.tokens, self.labels = torch.from_numpy(tokens), torch.from_numpy(labels)
        self._shown = self.tokens.masked_fill(self.labels != IGNORED, tokenizer.mask_token_id)

    def mean_of(self, losses: Float[Tensor, " vocab"]) -> float:
        """The loss of a guess that gives each token the same loss wherever it stands."""
        return float(losses[self.labels[self.labels != IGNORED]].mean())

    @torch.no_grad()
    def measure(self, model: PreTrainedModel) -> dict[str, Any]:
        """The `eval_loss` and the `signs`. Dropout is off meanwhile, so no random number is drawn."""
        was_training = model.training
        model.eval()
        try:
            loss = masked_loss(model, self._shown.to(model.device), self.labels.to(model.device))
            states = model.base_model(self.tokens.to(model.device), output_hidden_states=True).hidden_states[1:]
        finally:
            model.train(was_training)
        squares = torch.stack([state.cpu().double().square().sum((0, 1)) for state in states])
        return {"eval_loss": float(loss), "signs": signs_of(squares)}


class HeldOutLog(TrainerCallback):
    """Measures at the start and whenever the loss is logged. The Trainer's history is saved in each checkpoint."""

    def __init__(self, held_out: HeldOut) -> None:
        self._held_out = held_out

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **rest: Any
    ) -> None:
        if state.global_step == 0:
            state.log_history.append({"step": 0} | self._held_out.measure(rest["model"]))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **rest: Any) -> None:
        if "loss" in rest["logs"]:
            state.log_history[-1] |= self._held_out.measure(rest["model"])
