"""Labelled tasks to fine-tune on: GLUE's eight, image folders, and the user's own."""

import os
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mechfourier.core.errors import InputError, check_choice, check_count, import_extra
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import existing, open_text
from mechfourier.data.labelled import Labelled, labelled_rows, read_labelled
from mechfourier.data.media import Images, read_images
from mechfourier.data.sources import as_data
from mechfourier.data.tables import TABLE_SUFFIXES, Row, read_table

METRICS = ("accuracy", "f1", "matthews", "pearson", "spearman")


@dataclass(frozen=True)
class LabelledTask:
    """Labelled data to train on, and named splits to score.

    Attributes:
        train: `Labelled` texts or `Images`.
        evaluation: The same, by the split's name.
        metrics: Any of "accuracy", "f1", "matthews", "pearson" and "spearman". By default accuracy for classes, and
            both correlations for scores.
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
        """The task with at most this many examples, drawn at random, in the training split and in each other."""

        def some(split: Any, size: int | None) -> Any:
            if size is None or size >= len(split):
                return split
            check_count("The sample's size", size)
            return split.take(sorted(random.Random(seed).sample(range(len(split)), size)))

        splits = {name: some(split, evaluation) for name, split in self.evaluation.items()}
        return replace(self, train=some(self.train, train), evaluation=splits)


@dataclass(frozen=True)
class _Glue:
    columns: tuple[str, ...]
    """The label's header in GLUE's own files, then the texts'."""
    metrics: tuple[str, ...] = ("accuracy",)


GLUE = {
    "CoLA": _Glue((), ("matthews",)),
    "SST-2": _Glue(("label", "sentence")),
    "MRPC": _Glue(("Quality", "#1 String", "#2 String"), ("f1", "accuracy")),
    "STS-B": _Glue(("score", "sentence1", "sentence2"), ("pearson", "spearman")),
    "QQP": _Glue(("is_duplicate", "question1", "question2"), ("f1", "accuracy")),
    "MNLI": _Glue(("gold_label", "sentence1", "sentence2")),
    "QNLI": _Glue(("label", "question", "sentence")),
    "RTE": _Glue(("label", "sentence1", "sentence2")),
}


def _hub_name(task: str) -> str:
    return task.lower().replace("-", "")


def glue(task: str, source: PathLike | Mapping[str, Any] | None = None) -> LabelledTask:
    """One of the eight GLUE tasks, with its own metrics.

    Args:
        task: CoLA, SST-2, MRPC, STS-B, QQP, MNLI, QNLI or RTE.
        source: GLUE's folder or the task's own, or a `DatasetDict`. By default the task is fetched with `datasets`.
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
        splits = {path.stem: _read_glue(path, name) for path in [folder / "train.tsv", *paths]}
    else:
        splits = {key: as_data(source[key], "text") for key in source if key.startswith(("train", "validation"))}
    return LabelledTask(splits.pop("train", None), splits, name, GLUE[name].metrics)


def _read_glue(path: Path, task: str) -> Labelled:
    if columns := GLUE[task].columns:
        wanted = {role: (header,) for role, header in zip(("label", "text", "pair"), columns, strict=False)}
        return labelled_rows(read_table(path, wanted))
    with open_text(path) as file:  # CoLA has no header: source, label, the author's mark, sentence.
        lines = [(number, line.split("\t", 3)) for number, line in enumerate(file, 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty.")
    names = ("source", "label", "mark", "text")
    return labelled_rows(
        [Row(f"{path}, row {number},", dict(zip(names, cells, strict=False))) for number, cells in lines]
    )


def folder_task(folder: PathLike) -> LabelledTask:
    """A folder's `train` split and any of `validation`, `val`, `dev` and `test`: all tables, or all image folders."""
    root, names = existing(folder), ("train", "validation", "val", "dev", "test")
    paths = {
        path.stem.lower(): path
        for path in sorted(root.glob("*"))
        if path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES
    }
    if "train" not in paths or not paths.keys() & set(names[1:]):
        raise InputError(f"{root} must hold a train split and a test or validation split, as tables or image folders.")
    splits = {
        name: (read_images if paths[name].is_dir() else read_labelled)(paths[name]) for name in names if name in paths
    }
    return LabelledTask(splits.pop("train"), splits, root.resolve().name)
