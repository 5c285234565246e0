"""One task's share of the removal experiment."""

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from scipy import stats
from sklearn import metrics
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.data.labelled import class_ids
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.engine.legacy import sweep
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.interventions.patching import patched
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.damage import by_layer as points_by_layer
from mechfourier.outliers.dimensions.zeroing import (
    checked_dims,
    groups_of,
    random_dims,
    removal,
    removal_points,
    zero_dims,
)
from mechfourier.outliers.states import read_states
from mechfourier.training.classifiers import (
    FineTuning,
    new_classifier,
    train_classifier,
    train_head,
)
from mechfourier.training.runs import Run

BEFORE = "before fine-tuning"


_METRICS = {
    "accuracy": metrics.accuracy_score,
    "f1": lambda truth, guess: metrics.f1_score(truth, guess, average="binary" if max(*truth, *guess) < 2 else "macro"),
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda truth, guess: stats.pearsonr(truth, guess).statistic,
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
}


ROW_KEYS = ["task", "split", "metric", "removed", "layer"]


@dataclass
class TaskRuns:
    """Fine-tunes on one task, once for each seed that `rows` is asked for, and scores every removal."""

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
        backend, rows = backend_of(model), []
        plan = [] if before else list(self._removals(backend, seed))
        with patched(model, zero_dims(self.dims)) if before else nullcontext():
            head = None
            if self.settings.head_only:
                features = self._pooled_states(backend, self.task.train, ("train", before), [])
                labels = class_ids(self.task.train.labels or (), self.task.train.classes, plain.config)
                head = train_head(features, labels, plain.config.num_labels, arguments, head_seed)
            for split, data in self.task.evaluation.items():
                truth = class_ids(data.labels or (), data.classes, plain.config).tolist()
                outputs = self._outputs(backend, data, (split, before), plan, head)
                for (removed, layer), output in zip(
                    [(BEFORE if before else "none", None), *(p[:2] for p in plan)], outputs, strict=True
                ):
                    guess = (output[:, 0] if output.shape[1] == 1 else output.argmax(1)).tolist()
                    cell = {"task": self.task.name, "split": split, "removed": removed, "layer": layer, "seed": seed}
                    for metric in self.task.metrics or (
                        ("pearson", "spearman") if output.shape[1] == 1 else ("accuracy",)
                    ):
                        rows.append(
                            cell
                            | {"metric": metric, "examples": len(truth), "score": float(_METRICS[metric](truth, guess))}
                        )
        self.run.clear(folder)
        if self.settings.keep_models and not self.settings.head_only and self.run.state.is_main_process:
            plain.save_pretrained(folder)
            self.preprocessor.save_pretrained(folder)
        # The random draws of one run count as one score.
        means = (
            pd.DataFrame(rows).groupby([*ROW_KEYS, "seed", "examples"], sort=False, dropna=False, as_index=False).mean()
        )
        return means.astype(object).where(means.notna(), None).to_dict("records")

    def _removals(self, backend: Backend, seed: int) -> Iterator[tuple[str, int | None, list[int], Sequence[Point]]]:
        dims, points, rng = checked_dims(backend, self.dims), removal_points(backend), random.Random(seed)
        groups = [
            *groups_of(dims).items(),
            *(("random", random_dims(backend, dims, len(dims), rng)) for _ in range(self.controls)),
        ]
        for layer, where in [(None, points), *(points_by_layer(backend, points).items() if self.by_layer else ())]:
            yield from ((name, layer, group, where) for name, group in groups)

    def _outputs(self, backend: Backend, data: Any, key: Any, plan: list, head: Any) -> list[Tensor]:
        """The logits intact, then under each removal."""
        conditions = [removal(backend, group, where) for _, _, group, where in plan]
        if head is None:
            _, total = sweep(Samples(backend, data), conditions, "Scoring", lambda _, logits: logits.float().tolist())
            return [torch.tensor(logits) for logits in total.items.values()]
        keys = [key, *((key, layer, *group) for _, layer, group, _ in plan)]
        return [
            head(self._pooled_states(backend, data, own, edits))
            for own, edits in zip(keys, [[], *conditions], strict=True)
        ]

    def _pooled_states(self, backend: Backend, data: Any, key: Any, edits: list) -> Tensor:
        """The frozen body's final state at the first position, or a decoder's last. All seeds share it."""
        is_decoder = backend.modality == "text" and backend.tokenizer.cls_token is None
        point = Point("ln_final") if "ln_final" in backend.norm_sites() else backend.last_residual

        def work(batch: SampleBatch) -> Tally:
            states = read_states(samples, batch, [point], edits)[point]
            place = batch.real.sum(1) - 1 if is_decoder else 0
            return Tally(rows={"pooled": states[torch.arange(len(states)), place]})

        if key not in self._features:
            samples = Samples(backend, data)
            self._features[key] = samples.total(work, "Features").rows["pooled"]
        return self._features[key]
