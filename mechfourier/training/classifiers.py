"""Fine-tuning one classifier on the Trainer: the whole model, or a linear head on its frozen features."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from mechfourier.core.errors import InputError, warn
from mechfourier.data.labelled import Labelled
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.labels import class_ids
from mechfourier.data.media import Images
from mechfourier.interventions.patching import patched
from mechfourier.models import hub
from mechfourier.models.families import family_of, unknown_family
from mechfourier.models.hooked import HookedModel
from mechfourier.outliers.dimensions.zeroing import zero_dims
from mechfourier.training.recipes import check_counts, check_rates
from mechfourier.training.trainer import ResumingTrainer, trainer_arguments

_KEPT_CHECKPOINTS = 2


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """How to fine-tune a classifier.

    Attributes:
        head_only: Train only a linear head on the final hidden state of the first position (a decoder's last).
        epochs: The number of passes over the training examples. By default 3, or 30 for a head alone.
        learning_rate: The peak of a linear schedule with 6% warm-up: by default 2e-5, or 3e-3 for a head alone.
        batch_size: Examples in a step, over all processes.
        max_tokens: Longer texts are shortened to this, with a note that says how many.
        head_seed: Give every run the same initial head. By default each run's own seed decides.
        checkpoint_steps: Save this often, to resume from.
        keep_models: Keep each fine-tuned model in the run's folder.
    """

    head_only: bool = False
    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int = 32
    max_tokens: int = 128
    head_seed: int | None = None
    checkpoint_steps: int = 500
    keep_models: bool = False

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


def class_names(task: LabelledTask) -> list[str]:
    """The classes in the order that the model numbers them. A regression has the one output "score"."""
    labels = {label for split in (task.train, *task.evaluation.values()) for label in split.labels or ()}
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError(f"Some labels of {task.name} are names and some are numbers. Use one kind in every split.")
    if any(isinstance(label, float) for label in labels) or "pearson" in task.metrics or "spearman" in task.metrics:
        return ["score"]
    spellings = {str(label).casefold(): str(label) for label in sorted(labels)}
    names = list(task.train.classes or spellings.values())
    if len(names) < 2:
        raise InputError(f"Every label of {task.name} is {names[0]!r}, so there is nothing to learn.")
    return names


def numbered(task: LabelledTask) -> LabelledTask:
    """The task with each label as a place among its classes, so that labels 1 to 5 are not taken for places."""
    names = class_names(task)
    if task.train.classes or names == ["score"]:
        return task
    places = {name.casefold(): place for place, name in enumerate(names)}

    def renumbered(split: Labelled | Images) -> Labelled | Images:
        return replace(split, labels=[places[str(label).casefold()] for label in split.labels or ()], classes=names)

    splits = {name: renumbered(split) for name, split in task.evaluation.items()}
    return replace(task, train=renumbered(task.train), evaluation=splits)


def shortened(task: LabelledTask, tokenizer: Any, limit: int) -> tuple[LabelledTask, list[str]]:
    """The task with its long texts cut where the tokenizer truncates them, and a note if there were any."""
    if isinstance(task.train, Images):
        return task, []
    tokenizer = copy.deepcopy(tokenizer)  # It remembers its last truncation, and would be saved with that.
    tokenizer.truncation_side = "right"
    cut = 0

    def within_limit(split: Any) -> Labelled:
        nonlocal cut
        columns = [list(column) for column in (split.texts, split.pairs) if column is not None]
        for row, ids in enumerate(tokenizer(*columns, verbose=False)["input_ids"]):
            if len(ids) > limit:
                cut += 1
                kept = _truncated(tokenizer, [column[row] for column in columns], limit)
                for column, text in zip(columns, kept, strict=True):
                    column[row] = text
        return replace(split, texts=columns[0], pairs=None if split.pairs is None else columns[1])

    splits = {name: within_limit(split) for name, split in task.evaluation.items()}
    task = replace(task, train=within_limit(task.train), evaluation=splits)
    if not cut:
        return task, []
    return task, [warn(f"{cut:,} texts of {task.name} were shortened to max_tokens={limit}.")]


def _truncated(tokenizer: PreTrainedTokenizerBase, texts: list[str], limit: int) -> list[str]:
    """What the tokenizer keeps of a text, or of a pair, when it truncates to `limit` tokens."""
    if not tokenizer.is_fast:  # Such as ESM's. It gives no offsets.
        rows = [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        surplus = len(tokenizer.encode(*texts, verbose=False)) - limit
        *rows, _ = tokenizer.truncate_sequences(*rows, num_tokens_to_remove=surplus)
        return [tokenizer.decode(row) for row in rows if row is not None]
    owners = tokenizer(*texts, truncation=True, max_length=limit).sequence_ids()
    kept = []
    for index, text in enumerate(texts):
        spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        count = owners.count(index)
        if count < len(spans):
            # The two differ after a space, and where the cut falls between the bytes of one character.
            end_of_kept, start_of_dropped = spans[count - 1][1], spans[count][0]
            text = text[: min(end_of_kept, start_of_dropped)]
        kept.append(text)
    return kept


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
    if family_of(model.config) is None:
        raise unknown_family(model.config)
    body = set(model.base_model.modules())
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer not in body:
            layer.reset_parameters()
    return model


def train_classifier(
    model: PreTrainedModel, preprocessor: Any, data: Labelled | Images, arguments: TrainingArguments, removed: list[int]
) -> None:
    """Fine-tune in place, with the dimensions in `removed` held at zero throughout."""
    labels = class_ids(data.labels or (), data.classes, model.config)
    if isinstance(data, Labelled):
        _agree_on_padding(model, preprocessor)

    def collate(rows: list[int]) -> dict[str, Tensor]:
        if isinstance(data, Images):
            inputs = preprocessor([data.load(row) for row in rows], return_tensors="pt")
        else:
            texts = [data.texts[row] for row in rows]
            pairs = None if data.pairs is None else [data.pairs[row] for row in rows]
            inputs = preprocessor.pad(preprocessor(texts, pairs), return_tensors="pt")
        return dict(inputs) | {"labels": labels[rows]}

    with ExitStack() as stack:
        if removed:  # A HookedModel's hooks sit on the model's own modules, so they act on the Trainer's passes too.
            stack.enter_context(patched(HookedModel(model, family_of(model.config), None), zero_dims(removed)))  # type: ignore[arg-type]
        ResumingTrainer(
            model=model,
            args=arguments,
            data_collator=collate,
            train_dataset=range(len(data)),
            keep_checkpoints=_KEPT_CHECKPOINTS,
        ).fit()


def _agree_on_padding(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """A decoder pools the last token that is not its config's padding token, so the tokenizer must pad with that."""
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= model.get_input_embeddings().num_embeddings:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"  # On the left, a text's positions would depend on the rest of its batch.


class LinearHead(nn.Linear):
    """A linear layer that returns its loss when it is given labels, as the Trainer expects."""

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Any:
        logits = super().forward(input)
        if labels is None:
            return logits
        if self.out_features == 1:
            return {"loss": mse_loss(logits[:, 0], labels)}
        return {"loss": cross_entropy(logits, labels)}


def train_head(features: Tensor, labels: Tensor, outputs: int, arguments: TrainingArguments, seed: int) -> LinearHead:
    transformers.set_seed(seed)
    head = LinearHead(features.shape[1], outputs)
    examples = [{"input": row, "labels": label} for row, label in zip(features, labels, strict=True)]
    ResumingTrainer(model=head, args=arguments, train_dataset=examples, keep_checkpoints=_KEPT_CHECKPOINTS).fit()
    return head.cpu().requires_grad_(False)
