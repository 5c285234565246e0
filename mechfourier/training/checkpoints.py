"""When outliers appear: the same dimensions followed through a series of checkpoints."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.core.options import progress
from mechfourier.core.reading import ANY_OTHER
from mechfourier.core.result import Result, provenance
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.texts import read_texts
from mechfourier.models.series import Entry, as_series
from mechfourier.outliers.dimensions.damage import damage_trend
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.outliers.dimensions.trials import name_of_all
from mechfourier.plots.signs import signs_over_time
from mechfourier.study import Study
from mechfourier.training.classifiers import FineTuning, recorded
from mechfourier.training.curves import over_training
from mechfourier.training.removal import finetune_and_remove, task_digest
from mechfourier.training.removal_table import with_scores
from mechfourier.training.runs import Run, digest
from mechfourier.training.watching import learning_verdict, watch


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Emergence(Result):
    """By `checkpoint` and what is `removed`: the `loss` and `damage`, and with a task its fine-tuned `score`.

    Attributes:
        dims: The dimensions that are followed.
        found: Each checkpoint's own outliers, and its most damaging dimension.
        scores: With a task, its whole table for every checkpoint: every split and metric.
        signs: By `checkpoint` and `layer`: the `kurtosis`, the largest `dim`, and its `ratio` to the median dimension.
            They are early signs, and only damage makes an outlier.
        learning: For each checkpoint that predicts tokens: its `loss`, the `unigram_loss` of guessing by the tokens'
            frequencies in the scored text, the `gain` of the one over the other with its interval, and
            `uses_context`, which says that the gain is clearly above 0.1 nats.
    """

    title = "Emergence"
    glossary: ClassVar = {
        "checkpoint": ("label", "The checkpoint's name."),
        "outliers": ("label", "The checkpoint's own outlier dimensions."),
        "most_damaging": ("label", "The dimensions whose removal raises its loss most."),
        "together": ("change", "The rise in loss without all the dimensions that are followed."),
        "random": ("change", "The rise in loss without as many random dimensions."),
        ANY_OTHER: ("change", "The rise in loss without this dimension."),
        "uses_context": ("verdict", "Whether its loss is clearly below that of guessing by token frequencies."),
        "kurtosis": ("number", "How unevenly the dimensions share a layer's size, where that is highest. 1 is even."),
        "ratio": ("ratio", "The largest dimension's size over the median's, in the layer where that is highest."),
    }

    dims: list[int]
    found: pd.DataFrame
    scores: pd.DataFrame
    signs: pd.DataFrame = field(default_factory=pd.DataFrame)
    learning: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        having = self.found["checkpoint"][self.found["outliers"].map(len) > 0]
        if having.empty:
            first = "No checkpoint has an outlier"
        else:
            first = f"The first checkpoint with an outlier is {having.iloc[0]}"
        early, late = self.table["damage"][self.table["removed"] == name_of_all(self.dims)].iloc[[0, -1]]
        sentences = [first, f"Removing {self.dims} adds {early:+.3f} to the loss at first, and {late:+.3f} at last"]
        if not self.signs.empty:
            early, late = self._highest_signs()["kurtosis"].iloc[[0, -1]]
            sentences.append(f"The highest kurtosis of a layer goes from {early:.1f} to {late:.1f}")
        if not self.learning.empty:
            last = self.learning.iloc[-1]
            sentences.append(f"With a loss of {last['loss']:.2f}, {last['checkpoint']} {learning_verdict(last)}")
        return ". ".join(sentences) + "."

    def overview(self) -> pd.DataFrame:
        """Damage by checkpoint, with each one's own outliers and its highest early signs."""
        wide = self.table.pivot_table("damage", "checkpoint", "removed", sort=False).drop(columns="none")
        table = self.found.merge(wide, on="checkpoint")
        if not self.signs.empty:
            table = table.merge(self._highest_signs(), on="checkpoint")
        if not self.learning.empty:
            table = table.merge(self.learning[["checkpoint", "uses_context"]], on="checkpoint", how="left")
        return table

    def figures(self) -> list[Figure]:
        if self.signs.empty:
            return [self.figure()]
        return [self.figure(), self.sign_figure()]

    def sign_figure(self) -> Figure:
        """Each layer's early signs by checkpoint, beside the loss and that of token frequencies alone."""
        if self.signs.empty:
            raise InputError("This result holds no early signs. Run `emergence` again in the same folder to add them.")
        return signs_over_time(self.signs, self.learning, self._axis())

    def _highest_signs(self) -> pd.DataFrame:
        return self.signs.groupby("checkpoint", sort=False, as_index=False)[["kurtosis", "ratio"]].max()

    def _axis(self) -> str:
        return "step" if self.table["step"].notna().all() else "checkpoint"

    def figure(self) -> Figure:
        panels = {"loss": "loss", "damage": "rise in loss"}
        if "score" in self.table:
            panels["score"] = "fine-tuned score"
        return over_training(self.table, panels, self._axis(), color="removed", title=self.title)


def emergence(
    checkpoints: Any,
    texts: PathLike | Iterable[str],
    out: PathLike,
    *,
    revisions: Iterable[str] | None = None,
    dims: Indices | None = None,
    task: LabelledTask | None = None,
    finetuning: FineTuning | None = None,
    seeds: Indices = 0,
    tokenizer: str | None = None,
    sample: int = 32,
    max_tokens: int = 64,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
) -> Emergence:
    """Find each checkpoint's outliers, and measure the damage of the same dimensions in all. Running it again resumes.

    Each checkpoint's early signs, and its gain over token frequencies, are measured on the same pieces as the damage.

    Args:
        checkpoints: A Trainer's output folder, a list of names or folders in order, or one hub name with `revisions`.
        texts: The texts to score, as a list or a file.
        out: The run's folder.
        revisions: Branches on the hub, such as Pythia's "step1000".
        dims: The dimensions to follow. By default, the last checkpoint's outliers, or its two most damaging dimensions
            if it has none.
        task: Also fine-tune each checkpoint on this task, and remove the dimensions from that.
        finetuning: A `FineTuning` that says how to fine-tune on `task`.
        seeds: The seeds of the fine-tuning. Each checkpoint gets one run for each.
        tokenizer: A tokenizer's name or folder, for checkpoints that were saved without theirs.
        sample: How many pieces of text to score, drawn at random.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the draw of pieces, their masks and the random dimensions.
        device: "cpu" keeps the work off the GPU. By default, a GPU is used if there is one.
        force: Discard an earlier run in `out`. Other files there are kept.
    """
    series = as_series(checkpoints, revisions)
    if not all(isinstance(entry.source, str | os.PathLike) for entry in series):
        raise InputError("emergence takes names and folders, so that it can load one model at a time and resume.")
    data = read_texts(texts) if isinstance(texts, str | os.PathLike) else list(texts)
    given = None if dims is None else list(as_indices("dims", dims))
    sampling: dict[str, Any] = {"sample": sample, "max_tokens": max_tokens, "seed": seed}
    facts = {"checkpoints": [[str(entry.source), entry.revision] for entry in series], "dims": given, **sampling}
    tuning = None if task is None else {"task": task_digest(task), **recorded(finetuning or FineTuning())}
    settings = facts | {"texts": digest(data), "tokenizer": tokenizer, "finetuning": tuning}
    run = Run(out, settings, models=[entry.source for entry in series], tokenizer=tokenizer, force=force, device=device)

    def detect(model: Any) -> dict[str, Any]:
        found = find_outliers(model, data, **sampling)
        return {"outliers": found.dims, "most_damaging": found.table["dim"].head(2).tolist()}

    def damage(model: Any) -> list[dict[str, Any]]:
        return damage_trend(model, data, followed, **sampling).to_dict("records")

    def signs_in(model: Any) -> dict[str, Any]:
        return watch(Study(model, data, **sampling))

    def steps(entry: Entry, **functions: Callable[[Any], Any]) -> list[Any]:
        """What each function makes of a checkpoint, which is loaded once, and only if one of them is left to do."""

        def each(model: Any) -> list[Any]:
            return [run.step(f"{name} {entry.label}", partial(work, model)) for name, work in functions.items()]

        if all(f"{name} {entry.label}" in run.record.get("steps", {}) for name in functions):
            return each(None)
        return entry.use(each, device, tokenizer)

    [last] = steps(series[-1], detect=detect)
    followed = given or last["outliers"] or last["most_damaging"]
    tuned = partial(finetune_and_remove, dims=followed, seeds=seeds, settings=finetuning, controls=0, device=device)
    found, signs, learning, tables, scores, notes = [], [], [], [], [], []
    for index, entry in enumerate(progress(series, "Checkpoints")):
        labels = {"checkpoint": entry.label, "step": entry.step}
        own, rows, watched = steps(entry, detect=detect, damage=damage, watch=signs_in)
        found.append(labels | own)
        signs += [labels | row for row in watched["signs"]]
        learning += [labels | row for row in watched["learning"]]
        table = pd.DataFrame([labels | row for row in rows]).drop(columns="method")
        if task is not None:
            folder = run.folder / f"finetuned-{index}"
            scored = tuned(entry.source, task, folder, revision=entry.revision, tokenizer=tokenizer)
            table = with_scores(table, scored)
            scores.append(scored.table.assign(**labels))
            notes += [f"{entry.label}: {note}" for note in scored.notes]
        tables.append(table)
    return Emergence(
        table=pd.concat(tables, ignore_index=True),
        dims=followed,
        found=pd.DataFrame(found).drop(columns="step"),
        scores=pd.concat(scores, ignore_index=True) if scores else pd.DataFrame(),
        signs=pd.DataFrame(signs),
        learning=pd.DataFrame(learning),
        provenance=provenance(**facts, task=None if task is None else task.name),
        notes=notes,
    )
