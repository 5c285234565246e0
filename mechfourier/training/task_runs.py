"""One task's share of the removal experiment."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from sklearn import metrics
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.edit import Point
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.labels import class_ids
from mechfourier.interventions.patching import patched
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.trials import NONE, RANDOM, Removals
from mechfourier.outliers.dimensions.zeroing import by_layer, removal, removal_points, zero_dims
from mechfourier.study import CONTROL_EXAMPLES, Batch, Draws, Scores, Study, Tally
from mechfourier.training.classifiers import FineTuning, new_classifier, train_classifier, train_head
from mechfourier.training.runs import Run

BEFORE = "before fine-tuning"
ROW_KEYS = ["task", "split", "metric", "removed", "layer"]

Row = dict[str, Any]
Name = tuple[str, int | None]
"""What is removed, and from which one layer; or a kind of control, and which draw."""
Outputs = Float[Tensor, "example output"]
Head = Callable[[Tensor], Tensor]


_METRICS: dict[str, Callable[[Any, Any], float]] = {
    "accuracy": metrics.accuracy_score,
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda truth, guess: stats.pearsonr(truth, guess).statistic,
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
}


@dataclass
class TaskRuns:
    """Fine-tunes on one task, once for each seed that `outcome` is asked for, and scores every removal."""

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
    _features: dict[Hashable, dict[Name, Tensor]] = field(default_factory=dict, init=False)

    def outcome(self, seed: int, before: bool) -> dict[str, list[Row]]:
        """One run's "rows" of scores and the "draws" of its controls. With `before`, the dimensions are never there."""
        suffix = "-before" if before else ""
        folder = self.run.folder / f"task-{self.index}-seed-{seed}{suffix}"
        arguments = self.settings.arguments(folder, seed, self.device)
        head_seed = seed if self.settings.head_seed is None else self.settings.head_seed
        plain = new_classifier(self.name, self.revision, self.task, head_seed)
        if not self.settings.head_only:
            train_classifier(plain, self.preprocessor, self.task.train, arguments, self.dims if before else [])
        model = load(plain, tokenizer=self.preprocessor, device=arguments.device)
        rows: list[Row] = []
        draws: list[Row] = []
        with patched(model, zero_dims(self.dims)) if before else nullcontext():
            head = None
            if self.settings.head_only:
                train = Study(model, self.task.train)
                (features,) = self._pooled_states(train, {(BEFORE if before else NONE, None): []}, "train").values()
                head = train_head(features, _labels(train), plain.config.num_labels, arguments, head_seed)
            for split, data in self.task.evaluation.items():
                study, cell = Study(model, data, seed=seed), {"task": self.task.name, "split": split, "seed": seed}
                conditions = {(BEFORE, None): []} if before else self._conditions(study)
                outputs = self._outputs(study, conditions, head, ("scores", split))
                rows += [cell | row for row in self._rows(outputs, _labels(study))]
                if self.controls and not before:
                    draws += [cell | row for row in self._draws(study.at_most(CONTROL_EXAMPLES), head, split)]
        self.run.clear(folder)
        if self.settings.keep_models and not self.settings.head_only and self.run.state.is_main_process:
            plain.save_pretrained(folder)
            self.preprocessor.save_pretrained(folder)
        return {"rows": rows, "draws": draws}

    def _conditions(self, study: Study) -> dict[Name, Any]:
        """The intact model, and every removal."""
        points = removal_points(study.parts)
        places: dict[int | None, Sequence[Point]] = {None: points}
        if self.by_layer:
            places.update(by_layer(study.parts, points).items())
        conditions: dict[Name, Any] = {(NONE, None): []}
        for layer, where in places.items():
            trials = Removals(study, self.dims, where).rows(controls=1)
            conditions |= {(removed, layer): trial.condition for removed, trial in trials.items()}
        return conditions

    def _rows(self, outputs: dict[Name, Outputs], truth: Tensor) -> list[Row]:
        """Each removal's score by each metric."""
        first = next(iter(outputs.values()))
        usual_metrics = ("pearson", "spearman") if first.shape[1] == 1 else ("accuracy",)
        intact, rows = _scores(first, truth), []
        for (removed, layer), own in outputs.items():
            changes = {} if removed == BEFORE else _scores(own, truth).change_columns(intact)
            for metric in self.task.metrics or usual_metrics:
                score = _score(metric, own, truth)
                row = {"metric": metric, "removed": removed, "layer": layer, "examples": len(truth), "score": score}
                row |= {name.removeprefix(f"{metric}_"): change for name, change in changes.items()}
                rows.append({key: None if pd.isna(value) else value for key, value in row.items()})
        return rows

    def _draws(self, study: Study, head: Head | None, split: str) -> list[Row]:
        """The damage of all the dimensions together and of each control's draws.

        Every run gets the same draws, so that a draw's mean over the runs is as noisy as the real one's.
        """
        points = removal_points(study.parts)
        conditions: dict[Name, Any] = {("intact", 0): [], ("real", 0): removal(self.dims, points)}
        for kind, own in Removals(study, self.dims, points).controls(self.dims, Draws(self.controls)).items():
            conditions |= {(kind, number): condition for number, condition in enumerate(own)}
        outputs, truth = self._outputs(study, conditions, head, ("draws", split)), _labels(study)
        losses = {name: _scores(own, truth).mean_loss for name, own in outputs.items()}
        intact = losses.pop(("intact", 0))
        return [{"control": kind, "draw": number, "damage": loss - intact} for (kind, number), loss in losses.items()]

    def _outputs(
        self, study: Study, conditions: Mapping[Name, Any], head: Head | None, purpose: Hashable
    ) -> dict[Name, Outputs]:
        """The classifier's output under each condition: the model's own, or that of a head on its frozen body."""
        if head is None:
            return _by_row(study, lambda batch: batch.logits, sites=[], under=conditions)
        return {name: head(states) for name, states in self._pooled_states(study, conditions, purpose).items()}

    def _pooled_states(
        self, study: Study, conditions: Mapping[Name, Any], purpose: Hashable
    ) -> dict[Name, Float[Tensor, "example d_model"]]:
        """The frozen body's final state at the first position, or a decoder's last.

        All seeds share the body, so the states are kept, but for those of the row "random", which each draws anew.
        """
        parts, kept = study.parts, self._features.setdefault(purpose, {})
        position = "last" if parts.modality == "text" and parts.tokenizer.cls_token is None else 0
        point = Point("ln_final") if "ln_final" in parts.norm_sites() else parts.last_residual
        if missing := {name: own for name, own in conditions.items() if name not in kept or name[0] == RANDOM}:
            kept |= _by_row(study, lambda batch: batch[point], sites=[point], positions=position, under=missing)
        return {name: kept[name] for name in conditions}


def _by_row(study: Study, read: Callable[[Batch], Tensor], **options: Any) -> dict[Name, Tensor]:
    totals = study.total(lambda batch: Tally(rows={"read": read(batch)}), logits=True, label="Scoring", **options)
    return {name: total.rows["read"] for name, total in totals.items()}


def _labels(study: Study) -> Tensor:
    data: Any = study.data
    return class_ids(data.labels, data.classes, study.parts.config)[study.examples]


def _guesses(outputs: Outputs) -> Tensor:
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs.argmax(1)


def _score(metric: str, outputs: Outputs, truth: Tensor) -> float:
    right, guesses, classes = truth.tolist(), _guesses(outputs).tolist(), outputs.shape[1]
    if metric == "f1":  # Over classes that do not depend on the guesses, so that all removals are scored alike.
        average = "binary" if classes == 2 else "macro"
        return float(metrics.f1_score(right, guesses, labels=sorted(set(right)), average=average))
    return float(_METRICS[metric](right, guesses))


def _scores(outputs: Outputs, truth: Tensor) -> Scores:
    if outputs.shape[1] == 1:
        loss = (outputs[:, 0] - truth).square().double()
    else:
        loss = cross_entropy(outputs, truth, reduction="none").double()
    return Scores(loss, torch.ones_like(loss), (_guesses(outputs) == truth).double(), torch.ones_like(loss))
