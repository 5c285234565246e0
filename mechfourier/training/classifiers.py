"""Fine-tuning one classifier on the Trainer: the whole model, or its output layer on frozen features."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from mechfourier.data.labelled import Labelled
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.labels import class_ids
from mechfourier.data.media import Images
from mechfourier.interventions.patching import patched
from mechfourier.models import hub
from mechfourier.models.copying import shallow_copy
from mechfourier.models.hooked import HookedModel
from mechfourier.models.inference import family_for
from mechfourier.outliers.dimensions.zeroing import zero_dims
from mechfourier.training.recipes import check_counts, check_rates
from mechfourier.training.task_preparation import class_names
from mechfourier.training.trainer import ResumingTrainer, trainer_arguments

_KEPT_CHECKPOINTS = 2
_POOLED_BATCHES = 50


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """How to fine-tune a classifier.

    Attributes:
        head_only: Train only the output layer, on its inputs in the frozen model, which are computed once.
        epochs: The number of passes over the training examples. By default 3, or 30 for a head alone.
        learning_rate: The peak of a linear schedule with 6% warm-up: by default 2e-5, or 3e-3 for a head alone.
        batch_size: Examples in a step, over all processes.
        max_tokens: Longer texts are shortened to this, with a note that says how many.
        head_seed: Give every run the same initial head. By default each run's own seed decides.
        checkpoint_steps: Save this often, to resume from.
        keep_models: Keep each fine-tuned model in the run's folder.
        bf16: Train the whole model with bf16 products, which is faster where the hardware has them. The weights, and
            every score, stay in fp32.
    """

    head_only: bool = False
    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int = 32
    max_tokens: int = 128
    head_seed: int | None = None
    checkpoint_steps: int = 500
    keep_models: bool = False
    bf16: bool = False

    def __post_init__(self) -> None:
        check_counts(self, epochs=1, batch_size=1, max_tokens=8, head_seed=0, checkpoint_steps=1)
        check_rates(self, "learning_rate")

    def arguments(self, folder: Path, seed: int, device: str | None, **options: Any) -> TrainingArguments:
        """These settings as the Hugging Face Trainer's `TrainingArguments`.

        Args:
            folder: Where the Trainer saves its checkpoints.
            seed: The Trainer's seed.
            device: "cpu" keeps the work off the GPU. With None, a GPU is used if there is one.
            **options: Further arguments of `TrainingArguments`.
        """
        usual_epochs, usual_rate = (30, 3e-3) if self.head_only else (3, 2e-5)
        return trainer_arguments(
            folder,
            batch_size=self.batch_size,
            device=device,
            num_train_epochs=self.epochs or usual_epochs,
            learning_rate=usual_rate if self.learning_rate is None else self.learning_rate,
            warmup_steps=0.06,
            save_steps=self.checkpoint_steps,
            seed=seed,
            **options,
        )


def recorded(settings: FineTuning) -> dict[str, Any]:
    """As a run's record holds them. One without `bf16` is of a run in fp32."""
    return {name: value for name, value in asdict(settings).items() if name != "bf16" or value}


def new_classifier(name: str, revision: str | None, task: LabelledTask, seed: int) -> PreTrainedModel:
    """A pre-trained body under a fresh head, even if the checkpoint has a head of the right size."""
    is_image, names = isinstance(task.train, Images), class_names(task)
    kind = transformers.AutoModelForImageClassification if is_image else transformers.AutoModelForSequenceClassification
    transformers.set_seed(seed)
    model = hub.from_pretrained(
        kind,
        name,
        revision=revision,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        problem_type=None,
        id2label=dict(enumerate(names)),
        label2id={label: number for number, label in enumerate(names)},
    )
    family_for(shallow_copy(model))  # One that could not be analysed is refused before it is trained.
    for layer in _head_layers(model):
        layer.reset_parameters()
    return model


def train_classifier(
    model: PreTrainedModel,
    preprocessor: Any,
    data: Labelled | Images,
    arguments: TrainingArguments,
    removed: list[int],
    settings: FineTuning,
) -> None:
    """Fine-tune in place, with the dimensions in `removed` held at zero throughout."""
    labels, lengths = class_ids(data.labels or (), data.classes, model.config), [0] * len(data)
    if isinstance(data, Labelled):
        _agree_on_padding(model, preprocessor)
        lengths = list(map(len, preprocessor(list(data.texts), data.pairs and list(data.pairs))["input_ids"]))

    def inputs(rows: list[int]) -> dict[str, Tensor]:
        if isinstance(data, Images):
            return dict(preprocessor([data.load(row) for row in rows], return_tensors="pt"))
        pairs = None if data.pairs is None else [data.pairs[row] for row in rows]
        return dict(preprocessor.pad(preprocessor([data.texts[row] for row in rows], pairs), return_tensors="pt"))

    batch_size = arguments.train_batch_size * arguments.world_size
    order = training_order(lengths, int(arguments.num_train_epochs), batch_size, arguments.seed)
    arguments.num_train_epochs, arguments.train_sampling_strategy = 1, "sequential"  # The order holds every epoch.

    def fit(learner: nn.Module, batch: Callable[[list[int]], dict[str, Tensor]]) -> None:
        ResumingTrainer(
            model=learner,
            args=arguments,
            data_collator=lambda rows: batch(rows) | {"labels": labels[rows]},
            train_dataset=order,
            keep_checkpoints=_KEPT_CHECKPOINTS,
            bf16=settings.bf16 and not settings.head_only,
        ).fit()

    with ExitStack() as stack:
        if removed:  # A HookedModel's hooks sit on the model's own modules, so they act on the Trainer's passes too.
            stack.enter_context(patched(HookedModel(model, family_for(model), None), zero_dims(removed)))
        if not settings.head_only:
            fit(model, inputs)
            return
        output = _head_layers(model)[-1]
        with output.register_forward_hook(lambda _layer, given, _logits: given[0]):  # The logits are then its inputs.
            reader = ResumingTrainer(model=model, args=arguments, data_collator=inputs)
            features = torch.from_numpy(reader.predict(range(len(data))).predictions)
        fit(_WithLoss(output), lambda rows: {"features": features[rows]})


def _head_layers(model: PreTrainedModel) -> list[nn.Linear]:
    body = set(model.base_model.modules())
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer not in body]


def training_order(lengths: Sequence[int], epochs: int, batch_size: int, seed: int) -> list[int]:
    """The rows of every epoch, shuffled, but so that a batch's texts are of about one length, to spare padding."""
    rng, order = random.Random(seed), []
    rows = [row for _ in range(epochs) for row in rng.sample(range(len(lengths)), len(lengths))]
    # A pool is a small part of an epoch, so that a row meets other rows in each.
    pool_size = batch_size * max(1, min(_POOLED_BATCHES, len(lengths) // (4 * batch_size)))
    for start in range(0, len(rows), pool_size):
        pool = sorted(rows[start : start + pool_size], key=lengths.__getitem__)
        batches = [pool[first : first + batch_size] for first in range(0, len(pool), batch_size)]
        rng.shuffle(batches)
        order += [row for batch in sorted(batches, key=len, reverse=True) for row in batch]  # A short one comes last.
    return order


def _agree_on_padding(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """A decoder pools the last token that is not its config's padding token, so the tokenizer must pad with that."""
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= model.get_input_embeddings().num_embeddings:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"  # On the left, a text's positions would depend on the rest of its batch.


class _WithLoss(nn.Module):
    """An output layer that returns its loss, as the Trainer expects."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.layer(features)
        return {"loss": mse_loss(logits[:, 0], labels) if logits.shape[1] == 1 else cross_entropy(logits, labels)}
