"""Fine-tune, then remove the outliers: the paper's GLUE and CIFAR tables."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import pandas as pd

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.files import PathLike
from mechfourier.core.result import provenance
from mechfourier.core.verdicts import check_controls
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.media import Images
from mechfourier.interventions.patching import patched
from mechfourier.models import hub
from mechfourier.models.families import context_length
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.outliers.dimensions.trials import name_of_all
from mechfourier.outliers.dimensions.zeroing import zero_dims
from mechfourier.study import Study
from mechfourier.training.classifiers import FineTuning, new_classifier, recorded, train_classifier
from mechfourier.training.removal_scores import BEFORE, Rows, Scorer
from mechfourier.training.removal_table import RemovalTable, over_seeds, runs_table, unlearnt
from mechfourier.training.runs import Run, digest, file_digest
from mechfourier.training.task_preparation import numbered, shortened


def finetune_and_remove(
    model: PathLike,
    tasks: LabelledTask | Sequence[LabelledTask],
    out: PathLike,
    *,
    dims: Indices | None = None,
    seeds: Indices = (0, 1, 2, 3, 4),
    settings: FineTuning | None = None,
    by_layer: bool | int = False,
    remove_before: bool = False,
    controls: int | None = None,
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
        by_layer: Also remove from one layer at a time, and test each removal in its worst layer. A number does so on
            that many evenly spaced examples of each split.
        remove_before: Also fine-tune with the dimensions removed from the start.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length. By
            default they come in rounds, until the verdict can be given. Each task, split and seed is judged by itself.
        revision: A branch, tag or commit on the hub.
        tokenizer: The name or folder of a tokenizer or image processor, for a model that was saved without its own.
        device: "cpu" keeps the work off the GPU. By default, a GPU is used if there is one.
        force: Discard an earlier run in `out`. Other files there are kept.
    """
    check_controls(controls)
    check_count("by_layer", int(by_layer), 0)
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
    prepared = [numbered(task) for task in tasks]

    options = {"by_layer": by_layer, "remove_before": remove_before}
    facts = {"model": name, "revision": revision, "dims": dims, **options, **recorded(settings)}
    inputs: dict[str, str | None] = {"tokenizer=": str(tokenizer)}
    for task in tasks:
        inputs[f"the metrics or split names of {task.name}"] = digest([list(task.metrics), list(task.evaluation)])
        inputs[f"the images of {task.name}"] = _images_digest(task)
    # As version 0.1 recorded them, so that its runs resume: "controls" counts the random sets in the row "random".
    drawing = {"controls": 1, "draws": 19 if controls is None else controls, "in_rounds": controls is None}
    run = Run(
        out,
        facts | drawing | {"tasks": {task.name: task_digest(task) for task in tasks}},
        defaults=drawing,
        inputs=inputs,
        models=[name],
        tokenizer=tokenizer,
        force=force,
        device=device,
    )
    dims = dims or run.step(
        "dims", lambda: _find_dims(load(name, revision=revision, tokenizer=preprocessor, device=device), tasks[0])
    )

    def outcome(folder: Path, task: LabelledTask, seed: int, before: bool) -> dict[str, Rows]:
        """Fine-tune and score once. With `before`, the dimensions are never there."""
        plain = new_classifier(name, revision, task, seed if settings.head_seed is None else settings.head_seed)
        arguments = settings.arguments(folder, seed, device)
        train_classifier(plain, preprocessor, task.train, arguments, dims if before else [], settings)
        trained, found = load(plain, tokenizer=preprocessor, device=arguments.device), defaultdict[str, Rows](list)
        with patched(trained, zero_dims(dims)) if before else nullcontext():
            for split, data in task.evaluation.items():
                scorer = Scorer(Study(trained, data, seed=seed), task.metrics, dims, controls)
                parts = [scorer.as_trained() if before else scorer.everywhere()]
                if by_layer and not before:
                    parts.append(scorer.by_layer(None if by_layer is True else by_layer))
                for kind, rows in (item for part in parts for item in part.items()):
                    found[kind] += [{"task": task.name, "split": split, "seed": seed} | row for row in rows]
        if settings.keep_models and run.state.is_main_process:
            plain.save_pretrained(folder)
            preprocessor.save_pretrained(folder)
        return found

    kept: dict[str, Rows] = {"rows": [], "draws": [], "worst_layers": []}
    notes = []
    for index, whole in enumerate(prepared):
        task, cut = shortened(whole, preprocessor, min(settings.max_tokens, context_length(config)))
        notes += cut
        for seed, before in product(seeds, (False, True) if remove_before else (False,)):
            step = f"{task.name}, seed {seed}" + f", {BEFORE}" * before
            folder = run.folder / f"task-{index}-seed-{seed}{'-before' * before}"
            done = run.step(step, partial(outcome, folder, task, seed, before))
            run.clear(folder)
            for kind, rows in ({"rows": done} if isinstance(done, list) else done).items():  # A list is version 0.1's.
                kept[kind] += rows
    runs = runs_table(kept["rows"])
    sizes = {task.name: len(task.train) for task in tasks}
    return RemovalTable(
        table=over_seeds(runs),
        runs=runs,
        draws=pd.DataFrame([{"removed": name_of_all(dims), "layer": None} | row for row in kept["draws"]]),
        worst_layers=pd.DataFrame(kept["worst_layers"]),
        provenance=provenance(**facts | {"dims": dims}, controls=controls, seeds=seeds, train_examples=sizes),
        notes=notes + unlearnt(runs),
    )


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
