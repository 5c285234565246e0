"""A Trainer whose loss is the cross-entropy of the answer's tokens, and of nothing else."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import Trainer

from mechfourier.data.prefix_tree import as_bias, pack
from mechfourier.data.tokenizing import pad

Example = tuple[list[int], list[int]]
"""A prompt's tokens and its answer's."""


@dataclass(frozen=True)
class AnswerCollator:
    """Turns groups of examples into model inputs, with the places at which answer tokens are predicted."""

    packed: bool
    dtype: torch.dtype

    def __call__(self, groups: list[list[Example]]) -> dict[str, Tensor]:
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
            inputs = dict(zip(("input_ids", "attention_mask"), pad(rows, 0), strict=True))
        return inputs | {"owners": owners, "places": places, "labels": labels}


class AnswerTrainer(Trainer):
    """Unembeds only where an answer token is due. Its predictions are each problem's (correct, loss)."""

    def __init__(self, **options: Any) -> None:
        super().__init__(compute_metrics=_means, **options)
        self.model_accepts_loss_kwargs = False  # The loss is already a mean over its batch.

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        return cross_entropy(_answer_logits(model, inputs), inputs["labels"])

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        inputs = self._prepare_inputs(inputs)
        logits, labels, owners = _answer_logits(model, inputs), inputs["labels"], inputs["owners"]
        by_token = torch.stack([(logits.argmax(-1) != labels).float(), cross_entropy(logits, labels, reduction="none")])
        wrong, loss = by_token.new_zeros(2, int(owners.max()) + 1).index_add_(1, owners, by_token)
        # Greedy decoding is right exactly when every teacher-forced token is.
        return None, (wrong == 0).float(), loss


def _answer_logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    places, columns = inputs["places"].unique(return_inverse=True)
    features = {key: inputs[key] for key in ("input_ids", "attention_mask", "position_ids") if key in inputs}
    logits = model(**features, logits_to_keep=places, use_cache=False).logits
    return logits[0 if len(logits) == 1 else inputs["owners"], columns].float()


def _means(outcome: Any) -> dict[str, float]:
    return {"accuracy": float(outcome.predictions.mean()), "loss": float(outcome.label_ids.mean())}
