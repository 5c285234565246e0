"""Labelled tasks to fine-tune on: GLUE's eight, image folders, and the user's own."""

import os
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mechfourier.core.errors import InputError, check_choice, check_count, import_extra
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import existing, format_of, read_text, unpacked_name
from mechfourier.data.folders import only_one
from mechfourier.data.labelled import Labelled, labelled_from, read_labelled
from mechfourier.data.media import Images, read_images
from mechfourier.data.sources import as_data
from mechfourier.data.tables import TABLE_SUFFIXES, Column, read_table

METRICS = ("accuracy", "f1", "matthews", "pearson", "spearman")
_SCORED_SPLITS = ("validation", "val", "dev", "test")


@dataclass(frozen=True)
class LabelledTask:
    """Labelled data to train on, and named splits to score.

    Attributes:
        train: The examples to train on, as `Labelled` texts or as `Images` with labels.
        evaluation: Maps the name of each split to score to its examples, which are of the same kind as `train`.
        name: What results call the task.
        metrics: What to score: any of "accuracy", "f1", "matthews", "pearson" and "spearman". By default accuracy for
            classes, and both correlations for scores.
    """

    train: Labelled | Images
    evaluation: Mapping[str, Labelled | Images]
    name: str = "custom"
    metrics: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for metric in self.metrics:
            check_choice("metrics", metric, METRICS)
        if not isinstance(self.evaluation, Mapping) or not self.evaluation:
            raise InputError("evaluation= must name at least one split, such as {'dev': mf.read_labelled('dev.csv')}.")
        for name, split in {"train": self.train, **self.evaluation}.items():
            if type(split) is not type(self.train) or getattr(split, "labels", None) is None or not len(split):
                raise InputError(
                    f"The {name} split of {self.name} must be labelled texts or labelled images, as all are."
                )

    def sample(self, train: int | None = None, evaluation: int | None = None, *, seed: int = 0) -> "LabelledTask":
        """The same task with fewer examples, drawn at random.

        Args:
            train: The most training examples to keep. By default, all.
            evaluation: The most examples to keep in each split that is scored. By default, all.
            seed: Fixes which examples are drawn.
        """

        def some(split: Labelled | Images, size: int | None) -> Labelled | Images:
            if size is None or size >= len(split):
                return split
            check_count("The sample's size", size)
            return split.take(sorted(random.Random(seed).sample(range(len(split)), size)))

        splits = {name: some(split, evaluation) for name, split in self.evaluation.items()}
        return replace(self, train=some(self.train, train), evaluation=splits)


GLUE = {
    "CoLA": (),
    "SST-2": ("label", "sentence"),
    "MRPC": ("Quality", "#1 String", "#2 String"),
    "STS-B": ("score", "sentence1", "sentence2"),
    "QQP": ("is_duplicate", "question1", "question2"),
    "MNLI": ("gold_label", "sentence1", "sentence2"),
    "QNLI": ("label", "question", "sentence"),
    "RTE": ("label", "sentence1", "sentence2"),
}
"""The label's header in each task's own files, then the texts'."""
_F1 = ("f1", "accuracy")
_GLUE_METRICS = {"CoLA": ("matthews",), "MRPC": _F1, "QQP": _F1, "STS-B": ("pearson", "spearman")}


def _hub_name(task: str) -> str:
    return task.lower().replace("-", "")


def glue(task: str, source: PathLike | Mapping[str, Any] | None = None, *, encoding: str | None = None) -> LabelledTask:
    """One of the eight GLUE tasks, with its own metrics.

    Args:
        task: CoLA, SST-2, MRPC, STS-B, QQP, MNLI, QNLI or RTE.
        source: GLUE's folder or the task's own, or a `DatasetDict`. By default the task is fetched with `datasets`.
        encoding: The files' encoding. By default it is detected.
    """
    name = {_hub_name(known): known for known in GLUE}.get(_hub_name(task), task)
    check_choice("task", name, GLUE)
    if source is None:
        try:
            source = import_extra("datasets", "datasets").load_dataset("nyu-mll/glue", _hub_name(name))
        except OSError as error:
            raise InputError(
                f"Cannot fetch GLUE's {name} from the hub. Give the folder of GLUE's own files."
            ) from error
    splits: dict[str, Any]
    if isinstance(source, str | os.PathLike):
        folder = existing(source)
        folder = folder / name if (folder / name).is_dir() else folder
        paths = sorted(folder.glob("dev_*matched.tsv")) or [folder / "dev.tsv"]
        splits = {path.stem: _read_glue(path, name, encoding) for path in [folder / "train.tsv", *paths]}
    else:
        splits = {key: as_data(source[key], "text") for key in source if key.startswith(("train", "validation"))}
    return LabelledTask(splits.pop("train", None), splits, name, _GLUE_METRICS.get(name, ("accuracy",)))


def _read_glue(path: Path, task: str, encoding: str | None) -> Labelled:
    if task == "CoLA":
        return _read_cola(path, encoding)
    wanted = {role: (header,) for role, header in zip(("label", "text", "pair"), GLUE[task], strict=False)}
    return labelled_from(read_table(path, wanted, encoding=encoding))


def _read_cola(path: Path, encoding: str | None) -> Labelled:
    """CoLA has no header and no quoting. Its columns are the source, the label, the author's mark and the sentence."""
    lines = enumerate(read_text(path, encoding).split("\n"), 1)
    rows = {f"{path}, row {row},": line.split("\t", 3) for row, line in lines if line.strip()}
    if not rows:
        raise InputError(f"{path} is empty.")
    for origin, cells in rows.items():
        if len(cells) < 4:
            raise InputError(f"{origin} has {len(cells)} cells between tabs, but CoLA has 4.")
    _, labels, _, texts = zip(*rows.values(), strict=True)
    origins = list(rows)
    return Labelled(Column("text", [], texts, origins).texts(), Column("label", [], labels, origins).whole_numbers(1))


def folder_task(folder: PathLike, *, encoding: str | None = None) -> LabelledTask:
    """A folder's `train` split and any of `validation`, `val`, `dev` and `test`: all tables, or all image folders.

    Args:
        folder: The folder, whose name becomes the task's.
        encoding: The tables' encoding. By default it is detected.
    """
    root = existing(folder)
    candidates: dict[str, list[Path]] = {}
    for path in root.glob("*"):
        if path.is_dir() or format_of(path) in TABLE_SUFFIXES:
            candidates.setdefault(unpacked_name(path).stem.lower(), []).append(path)
    scored = [name for name in _SCORED_SPLITS if name in candidates]
    if "train" not in candidates or not scored:
        raise InputError(f"{root} must hold a train split and a test or validation split, as tables or image folders.")

    def read(name: str) -> Labelled | Images:
        path = only_one(candidates[name])
        if path.is_dir():
            return read_images(path, encoding=encoding)
        return read_labelled(path, encoding=encoding)

    return LabelledTask(read("train"), {name: read(name) for name in scored}, root.resolve().name)
