"""The result of `mf.evaluate`."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import Interval
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset, Measures
from mechfourier.engine.logits import top_tokens
from mechfourier.engine.losses import units
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.scoring import INTACT, Scores, errors_of, notes_on, position_notes, score
from mechfourier.evaluation.metrics import Metric, observer_of
from mechfourier.models.record import active_edits
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Score(Result):
    """How well a model does. `table` has one row for each problem, text, image or clip.

    Attributes:
        accuracy: Over the whole vocabulary. Without labels, agreement with the intact model; for transcripts, one
            less the word error rate; NaN where nothing is right or wrong.
        loss: In nats: by problem, token, example or character. See `provenance["objective"]`.
        accuracy_interval: A 95% interval.
        loss_interval: A 95% interval.
        predictions: For each problem, the number given, or None if it was no number. For each text, the tokens
            predicted; for a classifier, the class; for audio, the transcript.
        metric: The mean of `metric=`, if one was given.
    """

    title = "Score"

    accuracy: float
    loss: float
    accuracy_interval: Interval
    loss_interval: Interval
    predictions: list[Any]
    metric: float | None = None

    def summary(self) -> str:
        parts = [f"{self.provenance['objective']} loss {self.loss:.4g}"]
        if not math.isnan(self.accuracy):
            parts.insert(0, "accuracy {:.1%} ({:.1%} to {:.1%})".format(self.accuracy, *self.accuracy_interval))
        if self.metric is not None:
            parts.append(f"metric {self.metric:.4g}")
        return f"On {len(self.table):,} examples: {', '.join(parts)}."

    def overview(self) -> pd.DataFrame:
        """The ten examples with the highest loss."""
        return self.table.nlargest(10, "loss")

    def figure(self) -> Figure:
        if "error" in self.table:
            return charts.error_histogram(self.table, title="Prediction minus answer")
        return charts.histogram(self.table, "loss", title="Loss by example")


def score_of(dataset: Dataset, metric: Metric | None, decode: bool, is_part: bool) -> Score:
    """Unless the dataset `is_part` of the data, a text with nothing to score keeps its row."""
    measure, facts = observer_of(dataset, metric, bare=True), dataset.facts()
    notes = position_notes(dataset, active_edits(dataset.backend))

    def observe(batch: Any, logits: Tensor) -> Measures:
        measures = measure(batch, logits) if measure else {}
        if isinstance(dataset, Samples):
            measures["predicted"] = _predicted(dataset, batch, logits)
        return measures

    by_row = score(dataset, {INTACT: ()}, "Scoring", observe)[INTACT]
    if isinstance(dataset, ProblemSet):
        scores, (table, predictions) = by_row, _by_problem(dataset, by_row)
        facts |= {"objective": dataset.objective, "decode": decode}
    else:
        examples = sorted(set(dataset.origin)) if is_part else list(range(dataset.size))
        scores, predictions = _by_example(dataset.origin, examples, by_row)
        table = pd.DataFrame({"example": examples, "scored": scores.count.long().numpy()})
        table = table.assign(loss=(scores.loss / scores.count).numpy(), accuracy=(scores.hits / scores.trials).numpy())
    if metric is not None:
        table["metric"] = (scores["metric"] / scores.count).numpy()
    overall = scores.take(scores.count.nonzero()[:, 0].tolist()).columns()  # A blank text has nothing to score.
    return Score(
        table=table,
        accuracy=overall["accuracy"],
        loss=overall["loss"],
        accuracy_interval=(overall["accuracy_low"], overall["accuracy_high"]),
        loss_interval=(overall["loss_low"], overall["loss_high"]),
        predictions=predictions,
        metric=None if metric is None else float(scores["metric"].sum() / scores.count.sum()),
        provenance=provenance(**facts),
        notes=notes_on(dataset, by_row, competence=not facts["active"]) + notes,
    )


def _by_problem(problems: ProblemSet, scores: Scores) -> tuple[pd.DataFrame, list[Any]]:
    columns = {
        "prompt": problems.prompts,
        "answer": problems.targets,
        "output": [problems.text_of(ids) for ids in scores["written"]],
        "prediction": scores["predicted"].numpy(),
        "error": errors_of(problems, scores).numpy(),
        "correct": scores.hits.bool().numpy(),
        "loss": scores.loss.numpy(),
    }
    return pd.DataFrame(columns), [None if math.isnan(value) else int(value) for value in scores["predicted"].tolist()]


def _by_example(origin: list[int], examples: list[int], by_piece: Scores) -> tuple[Scores, list[Any]]:
    """The scores and predictions of each text's pieces, put together again."""
    size, places = len(examples), torch.searchsorted(torch.tensor(examples), torch.tensor(origin))

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(size).index_add(0, places, values)

    predictions: list[Any] = [None] * size
    for example, predicted in zip(places.tolist(), by_piece["predicted"], strict=True):
        predictions[example] = (predictions[example] or []) + predicted if isinstance(predicted, list) else predicted
    others = {"metric": summed(by_piece["metric"])} if "metric" in by_piece.others else {}
    loss, count, hits, trials = map(summed, (by_piece.loss, by_piece.count, by_piece.hits, by_piece.trials))
    return Scores(loss, count, hits, trials, others), predictions


def _predicted(samples: Samples, batch: SampleBatch, logits: Tensor) -> list[Any]:
    head, (output, owners) = samples.backend.head, units(logits, batch)
    if head == "none":
        return [None] * len(batch.rows)
    if head == "classifier":
        return (output[:, 0] if output.shape[1] == 1 else output.argmax(-1)).tolist()
    top = top_tokens(output)
    if head == "ctc" and hasattr(samples.processor, "tokenizer"):
        return [samples.processor.tokenizer.decode(top.tolist())]
    return [top[owners == row].tolist() for row in range(len(batch.rows))]
