"""Fine-tuning one classifier on the Trainer: the whole model, or a linear head on its frozen features."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.data.labelled import Labelled, class_ids
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.media import Images
from mechfourier.interventions.patching import patched
from mechfourier.models import hub
from mechfourier.models.families import family_of, unknown_family
from mechfourier.models.hooked import HookedModel
from mechfourier.outliers.dimensions.zeroing import zero_dims
from mechfourier.training.runs import fit, trainer_arguments


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """How to fine-tune a classifier.

    Attributes:
        head_only: Train only a linear head on the final hidden state of the first position (a decoder's last).
        epochs: By default 3, or 30 for a head alone.
        learning_rate: The peak of a linear schedule with 6% warm-up: by default 2e-5, or 3e-3 for a head alone.
        batch_size: Over all processes.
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
        for name, least in (("epochs", 1), ("batch_size", 1), ("max_tokens", 8), ("checkpoint_steps", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)

    def arguments(self, folder: Path, seed: int, device: str | None, **options: Any) -> Any:
        return trainer_arguments(
            folder,
            batch_size=self.batch_size,
            device=device,
            num_train_epochs=self.epochs or (30 if self.head_only else 3),
            learning_rate=self.learning_rate or (3e-3 if self.head_only else 2e-5),
            warmup_steps=0.06,
            save_steps=self.checkpoint_steps,
            save_total_limit=2,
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
    names = list(task.train.classes) or list({str(label).casefold(): str(label) for label in sorted(labels)}.values())
    if len(names) < 2:
        raise InputError(f"Every label of {task.name} is {names[0]!r}, so there is nothing to learn.")
    return names


def numbered(task: LabelledTask) -> LabelledTask:
    """The task with each label as a place among its classes, so that labels 1 to 5 are not taken for places."""
    names = class_names(task)
    if task.train.classes or names == ["score"]:
        return task
    places = {name.casefold(): place for place, name in enumerate(names)}

    def renumbered(split: Any) -> Any:
        return replace(split, labels=[places[str(label).casefold()] for label in split.labels], classes=names)

    splits = {name: renumbered(split) for name, split in task.evaluation.items()}
    return replace(task, train=renumbered(task.train), evaluation=splits)


def shortened(task: LabelledTask, tokenizer: Any, limit: int) -> tuple[LabelledTask, list[str]]:
    """The task with its long texts cut to fit, the longer of a pair first, and a note if there were any."""
    cut = 0

    def fitted(text: str, pair: str | None) -> tuple[str, str | None]:
        nonlocal cut
        parts = [text] if pair is None else [text, pair]
        while (over := len(tokenizer(*parts, verbose=False)["input_ids"]) - limit) > 0:
            cut += parts == [text, pair][: len(parts)]
            longest = max(range(len(parts)), key=lambda index: len(parts[index]))
            parts[longest] = parts[longest][: max(len(parts[longest]) // 2, len(parts[longest]) - 3 * over)]
        return parts[0], None if pair is None else parts[1]

    def within(split: Any) -> Labelled:
        texts, pairs = zip(*map(fitted, split.texts, split.pairs or [None] * len(split)), strict=True)
        return replace(split, texts=texts, pairs=split.pairs and pairs)

    if isinstance(task.train, Images):
        return task, []
    task = replace(task, train=within(task.train), evaluation={name: within(s) for name, s in task.evaluation.items()})
    return task, [warn(f"{cut:,} texts of {task.name} were shortened to max_tokens={limit}.")] if cut else []


def new_classifier(name: str, revision: str | None, task: LabelledTask, seed: int) -> Any:
    """A pre-trained body under a fresh head, even if the checkpoint has a head of the right size."""
    is_image, names = isinstance(task.train, Images), class_names(task)
    kind = transformers.AutoModelForImageClassification if is_image else transformers.AutoModelForSequenceClassification
    labels = {"id2label": dict(enumerate(names)), "label2id": {label: number for number, label in enumerate(names)}}
    transformers.set_seed(seed)
    model = hub.from_pretrained(
        kind, name, revision=revision, dtype=torch.float32, ignore_mismatched_sizes=True, problem_type=None, **labels
    )
    if family_of(model.config) is None:
        raise unknown_family(model.config)
    for child in model.children():
        for layer in child.modules() if child is not model.base_model else ():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
    if model.main_input_name == "input_ids" and getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = model.config.eos_token_id
    return model


def train_classifier(model: Any, preprocessor: Any, data: Any, arguments: Any, removed: list[int]) -> None:
    """Fine-tune in place, with the dimensions in `removed` held at zero throughout."""
    labels = class_ids(data.labels, data.classes, model.config)
    if isinstance(data, Images):
        examples: list[dict[str, Any]] = [{"row": row} for row in range(len(data))]
    else:
        encoded = preprocessor(list(data.texts), data.pairs and list(data.pairs))
        examples = [{"row": row} | {key: values[row] for key, values in encoded.items()} for row in range(len(data))]
        preprocessor.pad_token = preprocessor.pad_token or preprocessor.eos_token

    def collate(batch: list[dict[str, Any]]) -> dict[str, Tensor]:
        rows = [example["row"] for example in batch]
        if isinstance(data, Images):
            inputs = preprocessor([data.load(row) for row in rows], return_tensors="pt")
        else:
            inputs = preprocessor.pad([{k: v for k, v in e.items() if k != "row"} for e in batch], return_tensors="pt")
        return dict(inputs) | {"labels": labels[rows]}

    # A HookedModel's hooks sit on the model's own modules, so they act on the Trainer's passes too.
    with patched(HookedModel(model, family_of(model.config), None), zero_dims(removed)) if removed else nullcontext():  # type: ignore[arg-type]
        fit(transformers.Trainer(model=model, args=arguments, data_collator=collate, train_dataset=examples))


class LinearHead(nn.Linear):
    def forward(self, input: Tensor, labels: Tensor | None = None) -> Any:
        logits = super().forward(input)
        if labels is None:
            return logits
        return {"loss": mse_loss(logits[:, 0], labels) if self.out_features == 1 else cross_entropy(logits, labels)}


def train_head(features: Tensor, labels: Tensor, outputs: int, arguments: Any, seed: int) -> LinearHead:
    transformers.set_seed(seed)
    head = LinearHead(features.shape[1], outputs)
    examples = [{"input": row, "labels": label} for row, label in zip(features, labels, strict=True)]
    fit(transformers.Trainer(model=head, args=arguments, train_dataset=examples))
    return head.cpu().requires_grad_(False)
