"""Fine-tune, then remove the outliers: the paper's GLUE and CIFAR tables."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from reprlib import repr as brief
from typing import Any

import pandas as pd

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.core.result import provenance
from mechfourier.core.verdicts import check_controls
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.media import Images
from mechfourier.models import hub
from mechfourier.models.families import context_length
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.outliers.dimensions.trials import name_of_all
from mechfourier.training.classifiers import FineTuning, class_names, numbered, shortened
from mechfourier.training.removal_table import RemovalTable, over_seeds, runs_table
from mechfourier.training.runs import Run, digest, file_digest
from mechfourier.training.task_runs import BEFORE, TaskRuns

_NORMAL_95 = 1.96


def finetune_and_remove(
    model: PathLike,
    tasks: LabelledTask | Sequence[LabelledTask],
    out: PathLike,
    *,
    dims: Indices | None = None,
    seeds: Indices = (0, 1, 2, 3, 4),
    settings: FineTuning | None = None,
    by_layer: bool = False,
    remove_before: bool = False,
    controls: int = 19,
    revision: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    force: bool = False,
) -> RemovalTable:
    """Fine-tune once for each task and seed, and score intact, without each dimension, all, and a random set.

    Running it again resumes: finished seeds are kept, and an unfinished one goes on from its last checkpoint.

    Args:
        model: A pre-trained model's hub name or folder.
        tasks: One task or several, from `mf.data.glue`, `mf.data.folder_task` or `mf.data.LabelledTask`.
        out: The run's folder.
        dims: The dimensions to remove. By default, those that `find_outliers` finds in the pre-trained model on the
            first task's inputs.
        seeds: The seeds of the fine-tuning. Each task gets one run for each.
        settings: A `FineTuning` that says how to fine-tune.
        by_layer: Also remove from one layer at a time.
        remove_before: Also fine-tune with the dimensions removed from the start.
        controls: How many draws of random dimensions, and of a random push of the same length, the removal of all the
            dimensions is ranked among, by its loss on 64 examples. They cannot come in rounds, since every run has to
            score the same ones. To find one effect among m splits takes 20m − 1.
        revision: A branch, tag or commit on the hub.
        tokenizer: The name or folder of a tokenizer or image processor, for a model that was saved without its own.
        device: "cpu" keeps the work off the GPU. By default, a GPU is used if there is one.
        force: Discard an earlier run in `out`. Other files there are kept.
    """
    check_controls(controls)
    name, settings, seeds = str(model), settings or FineTuning(), as_indices("seeds", seeds)
    tasks = [tasks] if isinstance(tasks, LabelledTask) else list(tasks)
    if not seeds or not tasks or len({task.name for task in tasks}) < len(tasks):
        raise InputError("Give at least one seed and one task, and each task a name of its own.")
    config, is_image = hub.load_config(name, revision=revision), isinstance(tasks[0].train, Images)
    if dims is not None:
        dims = list(as_indices("dims", dims))
        if not dims or max(dims) >= config.hidden_size:
            raise InputError(
                f"dims={brief(dims)} must list some of this model's dimensions, 0 to {config.hidden_size - 1}."
            )
    main_input = "pixel_values" if is_image else "input_ids"
    preprocessor = hub.load_preprocessor(tokenizer or name, main_input, revision=None if tokenizer else revision)
    for task in tasks:
        class_names(task)  # It refuses labels that cannot be learnt.

    options = {"by_layer": by_layer, "remove_before": remove_before}
    facts = {"model": name, "revision": revision, "dims": dims, **options, **asdict(settings)}
    inputs: dict[str, str | None] = {"tokenizer=": str(tokenizer)}
    for task in tasks:
        inputs[f"the metrics or split names of {task.name}"] = digest([list(task.metrics), list(task.evaluation)])
        inputs[f"the images of {task.name}"] = _images_digest(task)
    run = Run(
        out,
        # A record counts the random sets in the row "random" as "controls".
        facts | {"controls": 1, "draws": controls, "tasks": {task.name: task_digest(task) for task in tasks}},
        defaults={"draws": controls},
        inputs=inputs,
        models=[name],
        tokenizer=tokenizer,
        force=force,
        device=device,
    )
    dims = dims or run.step(
        "dims", lambda: _find_dims(load(name, revision=revision, tokenizer=preprocessor, device=device), tasks[0])
    )
    outcomes, notes = [], []
    for index, whole in enumerate(tasks):
        task, cut = shortened(numbered(whole), preprocessor, min(settings.max_tokens, context_length(config)))
        notes += cut
        job = TaskRuns(run, name, revision, task, preprocessor, settings, dims, by_layer, controls, device, index)
        for seed in seeds:
            outcomes.append(run.step(f"{task.name}, seed {seed}", partial(job.outcome, seed, False)))
            if remove_before:
                outcomes.append(run.step(f"{task.name}, seed {seed}, {BEFORE}", partial(job.outcome, seed, True)))
    if controls and any(isinstance(outcome, list) for outcome in outcomes):
        notes.append("Some runs were finished by version 0.1, which drew no controls. The p-values leave them out.")
    outcomes = [{"rows": outcome, "draws": []} if isinstance(outcome, list) else outcome for outcome in outcomes]
    runs = runs_table([row for outcome in outcomes for row in outcome["rows"]])
    drawn = pd.DataFrame([row for outcome in outcomes for row in outcome["draws"]])
    table = over_seeds(runs, drawn, tested=name_of_all(dims))
    made = provenance(
        **(facts | {"dims": dims}),
        controls=controls,
        seeds=seeds,
        train_examples={task.name: len(task.train) for task in tasks},
    )
    return RemovalTable(table=table, runs=runs, draws=drawn, provenance=made, notes=notes + _unlearnt(table, tasks))


def _unlearnt(table: pd.DataFrame, tasks: Sequence[LabelledTask]) -> list[str]:
    """Says where a model has too little to lose for a removal to show anything."""
    splits, notes = {task.name: task.evaluation for task in tasks}, []
    for row in table.query("removed == 'none' and metric == 'accuracy'").itertuples():
        commonest = max(Counter(splits[row.task][row.split].labels).values()) / row.examples
        if row.score_low <= commonest:
            notes.append(
                f"On {row.task} {row.split} the intact model's {row.score:.0%} is not clearly above the "
                f"{commonest:.0%} of always giving the commonest label, so it has little to lose."
            )
    for row in table.query("removed == 'none' and metric in ('matthews', 'pearson')").itertuples():
        if not row.score > _NORMAL_95 / math.sqrt(row.examples):  # Either has a variance of 1/n by chance.
            notes.append(
                f"On {row.task} {row.split} the intact model's correlation of {row.score:.2f} is not clearly above "
                "0, so it has little to lose."
            )
    return notes


def task_digest(task: LabelledTask) -> str:
    """A fingerprint of the texts and labels. Images count by name, so that a moved data set still resumes."""
    described: list[object] = []
    for split in (task.train, *task.evaluation.values()):
        if isinstance(split, Images):
            described.append(([getattr(source, "name", None) for source in split.sources], list(split.labels or ())))
        else:
            described.append({key: getattr(split, key) for key in ("texts", "labels", "pairs", "classes")})
    return digest(described)


def _images_digest(task: LabelledTask) -> str | None:
    def content(images: Images, row: int) -> str:
        source = images.sources[row]
        if isinstance(source, str | os.PathLike) and os.access(source, os.R_OK):
            return file_digest(source)
        return hashlib.sha256(images.load(row).tobytes()).hexdigest()

    splits = [split for split in (task.train, *task.evaluation.values()) if isinstance(split, Images)]
    return digest(content(split, row) for split in splits for row in range(len(split))) if splits else None


def _find_dims(model: Any, task: LabelledTask) -> list[int]:
    unlabelled = Images(task.train.sources) if isinstance(task.train, Images) else list(task.train.texts)
    found = find_outliers(model, unlabelled)
    if not found.dims:
        raise InputError(f"No dimension was given, and none is found: {found.summary()} Choose some with dims=.")
    return found.dims
