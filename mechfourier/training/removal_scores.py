"""What one fine-tuned classifier loses without some dimensions, as the rows that a run's record keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mechfourier.outliers.dimensions.trials import NONE, RANDOM, Removals
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES
from mechfourier.outliers.dimensions.zeroing import by_layer, removal_points
from mechfourier.study import INTACT, Evidence, Study
from mechfourier.training.task_metrics import by_chance, metric_of, resampled

BEFORE = "before fine-tuning"
Rows = list[dict[str, Any]]
_LABELS = {"removed": NONE, "layer": None}
_EXACT = {
    name + end: column + end
    for name, column in (("score", "accuracy"), ("change", "accuracy_change"))
    for end in ("", "_low", "_high")
}
"""Accuracy's intervals need no resampling."""


def _guesses(logits: Tensor, _targets: Tensor) -> Tensor:
    return logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1)


def _weigh(study: Study, trials: Mapping[Any, Any], controls: int | None = 0) -> Evidence:
    return study.weigh(trials, controls=controls, observe={"guess": _guesses, "label": lambda _, targets: targets})


@dataclass(frozen=True)
class Scorer:
    """Scores a classifier on one split. Each method gives "rows", and perhaps "draws" and "worst_layers"."""

    study: Study
    metrics: Sequence[str]
    dims: list[int]
    controls: int | None

    def as_trained(self) -> dict[str, Rows]:
        """A model that never had the dimensions has nothing to set a change against."""
        rows = self._rows(_weigh(self.study, {}))
        unpaired = [{key: row[key] for key in row if "change" not in key and "damage" not in key} for row in rows]
        return {"rows": [row | {"removed": BEFORE} for row in unpaired]}

    def everywhere(self) -> dict[str, Rows]:
        """Intact, and without each dimension, all of them, and a random set."""
        trials = Removals(self.study, self.dims, removal_points(self.study.parts)).rows(None)
        evidence = _weigh(self.study, {(removed, None): trial for removed, trial in trials.items()}, self.controls)
        return {"rows": self._rows(evidence), "draws": evidence.draws(_LABELS).to_dict("records")}

    def by_layer(self, examples: int | None) -> dict[str, Rows]:
        """The same in one layer at a time. Half the examples choose each removal's worst, and the rest test it."""
        study, trials = self.study.at_most(examples), dict[tuple[str, int], Any]()
        for layer, points in by_layer(study.parts, removal_points(study.parts)).items():
            trials |= {(name, layer): trial for name, trial in Removals(study, self.dims, points).rows(None).items()}
        survey = _weigh(study, trials)
        rows = [row for row in self._rows(survey) if row["removed"] != NONE]
        if self.controls == 0 or len(study) < 2 * FEWEST_EXAMPLES:
            return {"rows": rows}
        choosing, testing = study.split(share=0.5)
        chosen = set(choosing.rows)
        places = [place for place, row in enumerate(study.rows) if row in chosen]
        ranked = sorted(trials, key=lambda name: survey.scores[name].take(places).mean_loss)
        worst = {removed: layer for removed, layer in ranked if removed != RANDOM}
        tested = {name: trial for name, trial in trials.items() if name in worst.items()}
        test = testing.weigh(tested, controls=self.controls, label="Worst layers")
        draws, table = test.draws(_LABELS), test.table(_LABELS)[1:]
        return {"rows": rows, "draws": draws.to_dict("records"), "worst_layers": table.to_dict("records")}

    def _rows(self, evidence: Evidence) -> Rows:
        """A sweep's table, with each row once for each of the task's metrics."""
        classes, rows = self.study.parts.config.num_labels, []
        truth, intact = (evidence.scores[INTACT][name].numpy() for name in ("label", "guess"))
        for row, scores in zip(evidence.table(_LABELS).to_dict("records"), evidence.scores.values(), strict=True):
            for name in self.metrics or (("pearson", "spearman") if classes == 1 else ("accuracy",)):
                metric = metric_of(name, classes, truth)
                if name == "accuracy":
                    own = {key: row[column] for key, column in _EXACT.items()}
                else:
                    own = resampled(metric, truth, scores["guess"].numpy(), intact)
                chance = by_chance(metric, classes, truth)
                rows.append({"metric": name, "examples": len(truth), "chance": chance, **own, **row})
        return rows
