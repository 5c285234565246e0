"""Fine-tune, then remove the outliers: the paper's GLUE and CIFAR tables."""

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from scipy import stats
from sklearn import metrics
from torch import Tensor

from mechfourier.core.edit import Indices, Point, as_indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.files import PathLike
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import proportion_interval
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.media import Images
from mechfourier.evaluation.losses import sweep
from mechfourier.models import hub
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import Tally
from mechfourier.models.families import context_length
from mechfourier.models.loading import load
from mechfourier.models.samples import SampleBatch, Samples, class_ids
from mechfourier.outliers.damage import by_layer as points_by_layer
from mechfourier.outliers.detection import find_outliers
from mechfourier.outliers.states import read_states
from mechfourier.outliers.zeroing import checked_dims, groups_of, random_dims, removal, removal_points, zero_dims
from mechfourier.patching import patched
from mechfourier.plots import charts
from mechfourier.training.classifiers import (
    FineTuning,
    class_names,
    new_classifier,
    shortened,
    train_classifier,
    train_head,
)
from mechfourier.training.runs import Run, digest

BEFORE = "before fine-tuning"
_METRICS = {
    "accuracy": metrics.accuracy_score,
    "f1": lambda truth, guess: metrics.f1_score(truth, guess, average="binary" if max(*truth, *guess) < 2 else "macro"),
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda truth, guess: stats.pearsonr(truth, guess).statistic,
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
}
_KEYS = ["task", "split", "metric", "removed", "layer"]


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
        firsts = self._headline().groupby("task", sort=False)["measure"].first()
        parts = self._headline()[lambda table: table["measure"].isin(firsts)].groupby("measure", sort=False)
        return " ".join(
            f"{name}: " + ", ".join(f"{r.removed} {100 * r.score:.1f}" for r in rows.itertuples()) + "."
            for name, rows in parts
        )

    def overview(self) -> pd.DataFrame:
        """The paper's table: percentages, as mean ± spread."""
        table = self._headline()
        cells = [
            f"{100 * r.score:.1f}" + ("" if pd.isna(r.spread) else f" ± {100 * r.spread:.1f}")
            for r in table.itertuples()
        ]
        wide = table.assign(cell=cells).pivot_table("cell", "measure", "removed", aggfunc="first", sort=False)
        return wide.rename_axis(columns=None).reset_index()

    def figure(self) -> Figure:
        labels = {"measure": "", "score": "score"}
        return charts.chart(
            "bar", self._headline(), "measure", "score", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        return [self.figure(), *([self.layer_figure()] if self.table["layer"].notna().any() else [])]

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
        device: Where to run.
        force: Discard an earlier run in `out`.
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
    preprocessor = hub.load_preprocessor(name, "pixel_values" if is_image else "input_ids", revision=revision)
    for task in tasks:
        class_names(task)
    options = {"by_layer": by_layer, "remove_before": remove_before, "controls": controls}
    facts = {"model": name, "revision": revision, "dims": dims, **options, **asdict(settings)}
    run = Run(out, facts | {"tasks": {task.name: task_digest(task) for task in tasks}}, force=force, device=device)
    dims = dims or run.step("dims", lambda: _find_dims(load(name, revision=revision, device=device), tasks[0]))
    rows, notes = [], []
    for index, whole in enumerate(tasks):
        task, cut = shortened(whole, preprocessor, min(settings.max_tokens, context_length(config)))
        job = _Job(run, name, revision, task, preprocessor, settings, dims, by_layer, controls, device, index)
        for seed in seeds:
            for before in (False, True)[: 1 + remove_before]:
                rows += run.step(f"{task.name}, seed {seed}" + f", {BEFORE}" * before, lambda: job.rows(seed, before))  # noqa: B023
        notes += cut
    runs = pd.DataFrame(rows).astype({"layer": "Int64"})
    table = runs.groupby(_KEYS, sort=False, dropna=False, as_index=False).agg(
        score=("score", "mean"), spread=("score", "std"), seeds=("seed", "nunique"), examples=("examples", "first")
    )
    table[["score_low", "score_high"]] = [
        proportion_interval(round(row.score * row.examples), row.examples)
        if row.metric == "accuracy"
        else (np.nan, np.nan)
        for row in table.itertuples()
    ]
    made = provenance(
        **(facts | {"dims": dims}), seeds=seeds, train_examples={task.name: len(task.train) for task in tasks}
    )
    return RemovalTable(table=table, runs=runs, provenance=made, notes=notes)


def task_digest(task: LabelledTask) -> str:
    splits: list[Any] = [task.train, *task.evaluation.values()]
    if isinstance(task.train, Images):  # Names without their folders, so that a moved data set still resumes.
        return digest([([getattr(source, "name", None) for source in s.sources], list(s.labels)) for s in splits])
    return digest([vars(split) for split in splits])


def _find_dims(model: Any, task: LabelledTask) -> list[int]:
    found = find_outliers(
        model, Images(task.train.sources) if isinstance(task.train, Images) else list(task.train.texts)
    )
    if not found.dims:
        raise InputError(f"No dimension was given, and none is found: {found.summary()} Choose some with dims=.")
    return found.dims


@dataclass
class _Job:
    """One task's runs."""

    run: Run
    name: str
    revision: str | None
    task: LabelledTask
    preprocessor: Any
    settings: FineTuning
    dims: list[int]
    by_layer: bool
    controls: int
    device: str | None
    index: int

    def __post_init__(self) -> None:
        self._features: dict[Any, Tensor] = {}

    def rows(self, seed: int, before: bool) -> list[dict[str, Any]]:
        folder = self.run.folder / (f"task-{self.index}-seed-{seed}" + "-before" * before)
        arguments = self.settings.arguments(folder, seed, self.device)
        head_seed = seed if self.settings.head_seed is None else self.settings.head_seed
        plain = new_classifier(self.name, self.revision, self.task, head_seed)
        if not self.settings.head_only:
            train_classifier(plain, self.preprocessor, self.task.train, arguments, self.dims if before else [])
        model = load(plain, tokenizer=self.preprocessor, device=arguments.device)
        anatomy, rows = Anatomy(model), []
        plan = [] if before else list(self._removals(anatomy, seed))
        with patched(model, zero_dims(self.dims)) if before else nullcontext():
            head = None
            if self.settings.head_only:
                features = self._first_states(anatomy, self.task.train, ("train", before), [])
                labels = class_ids(self.task.train.labels or (), self.task.train.classes, plain.config)
                head = train_head(features, labels, plain.config.num_labels, arguments, head_seed)
            for split, data in self.task.evaluation.items():
                truth = class_ids(data.labels or (), data.classes, plain.config).tolist()
                outputs = self._outputs(anatomy, data, (split, before), plan, head)
                for (removed, layer), output in zip(
                    [(BEFORE if before else "none", None), *(p[:2] for p in plan)], outputs, strict=True
                ):
                    guess = (output[:, 0] if output.shape[1] == 1 else output.argmax(1)).tolist()
                    labels_ = {"task": self.task.name, "split": split, "removed": removed, "layer": layer, "seed": seed}
                    for metric in self.task.metrics or (
                        ("pearson", "spearman") if output.shape[1] == 1 else ("accuracy",)
                    ):
                        rows.append(
                            labels_
                            | {"metric": metric, "examples": len(truth), "score": float(_METRICS[metric](truth, guess))}
                        )
        self.run.clear(folder)
        if self.settings.keep_models and not self.settings.head_only and self.run.state.is_main_process:
            plain.save_pretrained(folder)
            self.preprocessor.save_pretrained(folder)
        # The random draws of one run count as one score.
        means = (
            pd.DataFrame(rows).groupby([*_KEYS, "seed", "examples"], sort=False, dropna=False, as_index=False).mean()
        )
        return means.astype(object).where(means.notna(), None).to_dict("records")

    def _removals(self, anatomy: Anatomy, seed: int) -> Iterator[tuple[str, int | None, list[int], Sequence[Point]]]:
        dims, points, rng = checked_dims(anatomy, self.dims), removal_points(anatomy), random.Random(seed)
        groups = [
            *groups_of(dims).items(),
            *(("random", random_dims(anatomy, dims, len(dims), rng)) for _ in range(self.controls)),
        ]
        for layer, where in [(None, points), *(points_by_layer(anatomy, points).items() if self.by_layer else ())]:
            yield from ((name, layer, group, where) for name, group in groups)

    def _outputs(self, anatomy: Anatomy, data: Any, key: Any, plan: list, head: Any) -> list[Tensor]:
        """The logits intact, then under each removal."""
        conditions = [removal(anatomy, group, where) for _, _, group, where in plan]
        if head is None:
            _, total = sweep(Samples(anatomy, data), conditions, "Scoring", lambda _, logits: logits.float().tolist())
            return [torch.tensor(logits) for logits in total.items.values()]
        keys = [key, *((key, layer, *group) for _, layer, group, _ in plan)]
        return [
            head(self._first_states(anatomy, data, own, edits))
            for own, edits in zip(keys, [[], *conditions], strict=True)
        ]

    def _first_states(self, anatomy: Anatomy, data: Any, key: Any, edits: list) -> Tensor:
        """The frozen body's final state at the first position. It is the same for every seed, so it is kept."""
        point = Point("ln_final") if "ln_final" in anatomy.norm_sites() else Point("resid", anatomy.n_layers - 1)

        def work(batch: SampleBatch) -> Tally:
            return Tally(rows={"first": read_states(samples, batch, [point], edits)[point][:, 0]})

        if key not in self._features:
            samples = Samples(anatomy, data)
            self._features[key] = samples.total(work, "Features").rows["first"]
        return self._features[key]
