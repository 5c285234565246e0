"""Fine-tune, then remove the outliers: the paper's GLUE and CIFAR tables."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.files import PathLike
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import proportion_interval
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.media import Images
from mechfourier.models import hub
from mechfourier.models.families import context_length
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.plots import charts
from mechfourier.training.classifiers import FineTuning, class_names, numbered, shortened
from mechfourier.training.runs import Run, digest, file_digest, weights_digest
from mechfourier.training.task_runs import BEFORE, ROW_KEYS, TaskRuns


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RemovalTable(Result):
    """The mean `score` and its `spread` (a standard deviation) over seeds, by task, split, metric and `removed`.

    `layer` is empty where the removal is from all layers. `score_low` and `score_high` are, for accuracy, the
    interval that the split's size allows.

    Attributes:
        runs: The same for each seed.
    """

    title = "Fine-tune, then remove"

    runs: pd.DataFrame

    def _headline(self) -> pd.DataFrame:
        table = self.table[self.table["layer"].isna()]
        return table.assign(measure=table["task"] + " " + table["split"] + ", " + table["metric"])

    def summary(self) -> str:
        sentences = []
        for _, of_task in self._headline().groupby("task", sort=False):
            measure = of_task["measure"].iloc[0]
            rows = of_task[of_task["measure"] == measure]
            scores = ", ".join(f"{row.removed} {100 * row.score:.1f}" for row in rows.itertuples())
            sentences.append(f"{measure}: {scores}.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The paper's table: percentages, as mean ± spread."""
        table = self._headline()
        cells = [_percent(row.score, row.spread) for row in table.itertuples()]
        wide = table.assign(cell=cells).pivot_table("cell", "measure", "removed", aggfunc="first", sort=False)
        return wide.rename_axis(columns=None).reset_index()

    def figure(self) -> Figure:
        labels = {"measure": "", "score": "score"}
        return charts.chart(
            "bar", self._headline(), "measure", "score", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        if self.table["layer"].isna().all():
            return [self.figure()]
        return [self.figure(), self.layer_figure()]

    def layer_figure(self) -> Figure:
        """The first metric with the removal in one layer at a time."""
        table = self.table.dropna(subset="layer").astype({"layer": int}).drop(columns=["score_low", "score_high"])
        if table.empty:
            raise InputError("This run did not remove by layer. Run it with by_layer=True.")
        table = table[table["metric"] == table.groupby("task")["metric"].transform("first")]
        table = table.assign(panel=table["task"] + " " + table["split"])
        return charts.chart(
            "line", table, "layer", "score", color="removed", facet="panel", title="Removal from one layer"
        )


def _percent(score: float, spread: float) -> str:
    if pd.isna(spread):
        return f"{100 * score:.1f}"
    return f"{100 * score:.1f} ± {100 * spread:.1f}"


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
    controls: int = 1,
    revision: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    force: bool = False,
) -> RemovalTable:
    """Fine-tune once for each task and seed, and score intact, without each dimension, all, and random ones.

    Running it again resumes: finished seeds are kept, and an unfinished one goes on from its last checkpoint.

    Args:
        model: A pre-trained model's hub name or folder.
        tasks: From `mf.data.glue`, `mf.data.folder_task` or `mf.data.LabelledTask`.
        out: The run's folder.
        dims: By default, what `find_outliers` finds in the pre-trained model on the first task's inputs.
        seeds: One run for each.
        settings: How to fine-tune.
        by_layer: Also remove from one layer at a time.
        remove_before: Also fine-tune with the dimensions removed from the start.
        controls: How many draws of random dimensions each run averages over.
        revision: A branch, tag or commit on the hub.
        tokenizer: For a model that was saved without its own.
        device: Where to run.
        force: Discard an earlier run in `out`. Other files there are kept.
    """
    check_count("controls", controls, 0)
    name, settings, seeds = str(model), settings or FineTuning(), as_indices("seeds", seeds)
    tasks = [tasks] if isinstance(tasks, LabelledTask) else list(tasks)
    if not seeds or not tasks or len({task.name for task in tasks}) < len(tasks):
        raise InputError("Give at least one seed and one task, and each task a name of its own.")
    config, is_image = hub.load_config(name, revision=revision), isinstance(tasks[0].train, Images)
    if dims is not None:
        dims = list(as_indices("dims", dims))
        if not dims or max(dims) >= config.hidden_size:
            raise InputError(f"dims={dims} must list some of this model's dimensions, 0 to {config.hidden_size - 1}.")
    main_input = "pixel_values" if is_image else "input_ids"
    preprocessor = hub.load_preprocessor(tokenizer or name, main_input, revision=None if tokenizer else revision)
    for task in tasks:
        class_names(task)  # It refuses labels that cannot be learnt.

    options = {"by_layer": by_layer, "remove_before": remove_before, "controls": controls}
    facts = {"model": name, "revision": revision, "dims": dims, **options, **asdict(settings)}
    inputs = {f"the weights in {name}": weights_digest(name), "tokenizer=": str(tokenizer)}
    for task in tasks:
        inputs[f"the metrics or split names of {task.name}"] = digest([list(task.metrics), list(task.evaluation)])
        inputs[f"the images of {task.name}"] = _images_digest(task)
    run = Run(
        out,
        facts | {"tasks": {task.name: task_digest(task) for task in tasks}},
        inputs=inputs,
        sources=[name, tokenizer or name],
        force=force,
        device=device,
    )
    dims = dims or run.step(
        "dims", lambda: _find_dims(load(name, revision=revision, tokenizer=preprocessor, device=device), tasks[0])
    )
    rows, notes = [], []
    for index, whole in enumerate(tasks):
        task, cut = shortened(numbered(whole), preprocessor, min(settings.max_tokens, context_length(config)))
        notes += cut
        job = TaskRuns(run, name, revision, task, preprocessor, settings, dims, by_layer, controls, device, index)
        for seed in seeds:
            rows += run.step(f"{task.name}, seed {seed}", partial(job.rows, seed, False))
            if remove_before:
                rows += run.step(f"{task.name}, seed {seed}, {BEFORE}", partial(job.rows, seed, True))
    runs = pd.DataFrame(rows).astype({"layer": "Int64"})
    made = provenance(
        **(facts | {"dims": dims}), seeds=seeds, train_examples={task.name: len(task.train) for task in tasks}
    )
    return RemovalTable(table=_over_seeds(runs), runs=runs, provenance=made, notes=notes)


def _over_seeds(runs: pd.DataFrame) -> pd.DataFrame:
    table = runs.groupby(ROW_KEYS, sort=False, dropna=False, as_index=False).agg(
        score=("score", "mean"), spread=("score", "std"), seeds=("seed", "nunique"), examples=("examples", "first")
    )
    table[["score_low", "score_high"]] = np.nan
    for row in table[table["metric"] == "accuracy"].itertuples():
        interval = proportion_interval(round(row.score * row.examples), row.examples)
        table.loc[row.Index, ["score_low", "score_high"]] = interval
    return table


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
