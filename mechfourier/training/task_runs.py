"""One task's share of the removal experiment."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from sklearn import metrics
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.edit import Condition, Point
from mechfourier.core.stats import interval_columns, paired_rate_interval
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.scoring import Scores, mean_of
from mechfourier.engine.tally import Tally
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, evenly_spaced
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.patching import patched
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.trials import RANDOM, Name, Removals, groups_of
from mechfourier.outliers.dimensions.zeroing import by_layer, checked_dims, removal_points, zero_dims
from mechfourier.training.classifiers import FineTuning, new_classifier, train_classifier, train_head
from mechfourier.training.runs import Run

BEFORE = "before fine-tuning"
ROW_KEYS = ["task", "split", "metric", "removed", "layer"]

Row = dict[str, Any]
Outputs = Float[Tensor, "example output"]
Head = Callable[[Tensor], Tensor]


def _f1(truth: Sequence[int], guess: Sequence[int]) -> float:
    return metrics.f1_score(truth, guess, average="binary" if max(*truth, *guess) < 2 else "macro")


_METRICS: dict[str, Callable[[Any, Any], float]] = {
    "accuracy": metrics.accuracy_score,
    "f1": _f1,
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
    draws: int
    device: str | None
    index: int
    _features: dict[Hashable, Tensor] = field(default_factory=dict, init=False)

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
        backend, head = backend_of(model), None
        rows: list[Row] = []
        draws: list[Row] = []
        with patched(model, zero_dims(self.dims)) if before else nullcontext():
            if self.settings.head_only:
                train = Samples(backend, self.task.train)
                (features,) = self._pooled_states(train, {before: ()}, "train").values()
                head = train_head(features, _labels(train), plain.config.num_labels, arguments, head_seed)
            conditions = {Name(BEFORE): ()} if before else self._conditions(backend, seed)
            for split, data in self.task.evaluation.items():
                samples, cell = Samples(backend, data), {"task": self.task.name, "split": split, "seed": seed}
                outputs = self._outputs(samples, conditions, head, ("scores", split))
                rows += [cell | row for row in self._rows(outputs, _labels(samples))]
                if self.draws and not before:
                    draws += [cell | row for row in self._draws(samples, head, split)]
        self.run.clear(folder)
        if self.settings.keep_models and not self.settings.head_only and self.run.state.is_main_process:
            plain.save_pretrained(folder)
            self.preprocessor.save_pretrained(folder)
        return {"rows": rows, "draws": draws}

    def _conditions(self, backend: Backend, seed: int) -> dict[Name, Condition]:
        """The intact model, and every removal. A name's setting is its one layer, if it has one."""
        dims, points = checked_dims(backend, self.dims), removal_points(backend)
        places: dict[int | None, Sequence[Point]] = {None: points}
        if self.by_layer:
            places.update(by_layer(backend, points).items())
        conditions: dict[Name, Condition] = {Name("none"): ()}
        for layer, where in places.items():
            trials = Removals(backend, dims, where, Draws(self.controls, seed)).rows(groups_of(dims), (), layer)
            conditions |= {name: trial.condition for name, trial in trials.items()}
        return conditions

    def _rows(self, outputs: dict[Name, Outputs], truth: Tensor) -> list[Row]:
        """Each removal's score by each metric. The random draws of one run count as one score."""
        by_row: dict[tuple[str, Hashable], list[Outputs]] = {}
        for name, own in outputs.items():
            by_row.setdefault((name.removed, name.setting), []).append(own)
        first = next(iter(outputs.values()))
        usual_metrics = ("pearson", "spearman") if first.shape[1] == 1 else ("accuracy",)
        intact, rows = _scores(first, truth), []
        for (removed, layer), draws in by_row.items():
            scores = mean_of([_scores(own, truth) for own in draws])
            for metric in self.task.metrics or usual_metrics:
                score = float(np.mean([_METRICS[metric](truth.tolist(), _guesses(own).tolist()) for own in draws]))
                row = {"metric": metric, "removed": removed, "layer": layer, "examples": len(truth), "score": score}
                if removed != BEFORE:
                    row |= scores.damage_columns(intact)
                    if metric == "accuracy":
                        row |= interval_columns(
                            "change", *paired_rate_interval(scores.hits - intact.hits, scores.trials)
                        )
                rows.append({key: None if _is_nan(value) else value for key, value in row.items()})
        return rows

    def _draws(self, samples: Samples, head: Head | None, split: str) -> list[Row]:
        """The damage of all the dimensions together and of each control's draws, on some of the examples.

        Every run gets the same draws, so that a draw's mean over the runs is as noisy as the real one's.
        """
        backend, subset = samples.backend, samples.take(evenly_spaced(len(samples), CONTROL_EXAMPLES))
        trial = Removals(backend, self.dims, removal_points(backend), Draws(self.draws)).trial(self.dims)
        conditions: dict[tuple[str, int], Condition] = {("intact", 0): (), ("real", 0): trial.condition}
        for kind, own in trial.controls.items():
            conditions |= {(kind, number): condition for number, condition in enumerate(own)}
        outputs = self._outputs(subset, conditions, head, ("draws", split))
        losses = {name: _scores(own, _labels(subset)).mean_loss for name, own in outputs.items()}
        intact = losses.pop(("intact", 0))
        return [{"control": kind, "draw": number, "damage": loss - intact} for (kind, number), loss in losses.items()]

    def _outputs(
        self, samples: Samples, conditions: Mapping[Any, Condition], head: Head | None, purpose: Hashable
    ) -> dict[Any, Outputs]:
        """The classifier's output under each condition: the model's own, or that of a head on its frozen body."""
        if head is not None:
            return {name: head(states) for name, states in self._pooled_states(samples, conditions, purpose).items()}

        def work(batch: SampleBatch) -> Tally:
            return Tally(rows={name: reading.logits for name, reading in batch.run_each(conditions)})

        logits = samples.total(work, "Scoring", conditions=conditions.values()).rows
        return {name: logits[name] for name in conditions}

    def _pooled_states(
        self, samples: Samples, conditions: Mapping[Any, Condition], purpose: Hashable
    ) -> dict[Any, Float[Tensor, "example d_model"]]:
        """The frozen body's final state at the first position, or a decoder's last.

        All seeds share the body, so the states are kept, but for those of the row "random", which each draws anew.
        """
        backend = samples.backend
        is_decoder = backend.modality == "text" and backend.tokenizer.cls_token is None
        point = Point("ln_final") if "ln_final" in backend.norm_sites() else backend.last_residual
        missing = {name: own for name, own in conditions.items() if (purpose, name) not in self._features}

        def work(batch: SampleBatch) -> Tally:
            readings = batch.run_each(missing, points=[point], logits=False)
            return Tally(rows={name: reading.states[point] for name, reading in readings})

        states = {}
        if missing:
            position = "last" if is_decoder else (0,)
            states = samples.total(work, "Features", conditions=missing.values(), positions=position).rows
        for name, own in states.items():
            if not (isinstance(name, Name) and name.removed == RANDOM):
                self._features[purpose, name] = own
        return {name: states[name] if name in states else self._features[purpose, name] for name in conditions}


def _labels(samples: Samples) -> Tensor:
    assert samples.labels is not None
    return torch.stack([samples.labels[example] for example in samples.origin])


def _guesses(outputs: Outputs) -> Tensor:
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs.argmax(1)


def _scores(outputs: Outputs, truth: Tensor) -> Scores:
    if outputs.shape[1] == 1:
        loss = (outputs[:, 0] - truth).square().double()
    else:
        loss = cross_entropy(outputs, truth, reduction="none").double()
    return Scores(loss, torch.ones_like(loss), (_guesses(outputs) == truth).double(), torch.ones_like(loss))


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
