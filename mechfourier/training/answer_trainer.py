"""A Trainer whose loss is the cross-entropy of the answer's tokens, and of nothing else."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import EvalPrediction

from mechfourier.data.prefix_tree import as_bias, pack
from mechfourier.data.tokenizing import pad
from mechfourier.training.trainer import ResumingTrainer

Example = tuple[list[int], list[int]]
"""A prompt's tokens and its answer's."""

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class AnswerCollator:
    """Turns groups of examples into model inputs.

    Each answer token is a `label`, which the example `owners` names must predict at the position `places` names.

    Attributes:
        packed: Whether the examples go into one row as a prefix tree, or into a padded row each.
        dtype: The model's, which a packed row's mask must have.
    """

    packed: bool
    dtype: torch.dtype

    def __call__(self, groups: list[list[Example]]) -> Inputs:
        examples = [example for group in groups for example in group]
        rows = [prompt + answer[:-1] for prompt, answer in examples]
        targets = [
            (owner, len(prompt) - 1 + offset, token)
            for owner, (prompt, answer) in enumerate(examples)
            for offset, token in enumerate(answer)
        ]
        owners, places, labels = torch.tensor(targets).T
        if self.packed:
            tree = pack(rows)
            places = torch.tensor([tree.paths[owner][place] for owner, place, _ in targets])
            inputs = {
                "input_ids": tree.tokens[None],
                "position_ids": tree.depths[None],
                "attention_mask": as_bias(tree.visible[None], self.dtype),
            }
        else:
            tokens, mask = pad(rows, pad_id=0)
            inputs = {"input_ids": tokens, "attention_mask": mask}
        return inputs | {"owners": owners, "places": places, "labels": labels}


class AnswerTrainer(ResumingTrainer):
    """Unembeds only where an answer token is due. Its predictions are each problem's (correct, loss)."""

    def compute_loss(self, model: nn.Module, inputs: Inputs, *_: Any, **__: Any) -> Tensor:
        return cross_entropy(_answer_logits(model, inputs), inputs["labels"])

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Inputs, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        inputs = self._prepare_inputs(inputs)
        with self._fastest_products(inputs):
            logits, labels, owners = _answer_logits(model, inputs), inputs["labels"], inputs["owners"]
        zeros = logits.new_zeros(int(owners.max()) + 1)
        mistakes = zeros.index_add(0, owners, (logits.argmax(-1) != labels).float())
        losses = zeros.index_add(0, owners, cross_entropy(logits, labels, reduction="none"))
        # Greedy decoding is right exactly when every teacher-forced token is.
        return None, (mistakes == 0).float(), losses


def _answer_logits(model: nn.Module, inputs: Inputs) -> Float[Tensor, "label vocabulary"]:
    places, columns = inputs["places"].unique(return_inverse=True)
    features = {key: inputs[key] for key in ("input_ids", "attention_mask", "position_ids") if key in inputs}
    logits = model(**features, logits_to_keep=places, use_cache=False).logits
    is_packed = "position_ids" in inputs
    rows = 0 if is_packed else inputs["owners"]
    return logits[rows, columns].float()


def mean_scores(outcome: EvalPrediction) -> dict[str, float]:
    correct, losses = outcome.predictions, outcome.label_ids
    return {"accuracy": float(correct.mean()), "loss": float(losses.mean())}
