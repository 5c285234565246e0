"""The result of `mf.evaluate`."""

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
from mechfourier.engine.sample_batch import SampleBatch
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import INTACT, Scores, notes_on, score
from mechfourier.plots import charts
from mechfourier.study.metrics import Metric, observer_of

_ACCURACY = {
    "answer": "The model gets {share} of {examples} right",
    "next-token": "In {examples}, the model predicts {share} of the scored tokens",
    "masked-LM": "In {examples}, the model predicts {share} of the masked tokens",
    "label": "The model gives {share} of {examples} the right label",
    "CTC": "In {examples}, the model gets {share} of the words right",
    "divergence": "In {examples}, the model keeps {share} of the intact model's top choices",
}
_LOSS = {
    "answer": "The loss is {loss} nats per answer.",
    "next-token": "The loss is {loss} nats per token.",
    "masked-LM": "The loss is {loss} nats per masked token.",
    "label": "The loss is {loss} nats per example.",
    "CTC": "The loss is {loss} nats per character.",
    "divergence": "Its divergence from that model is {loss} nats.",
    "distance": "In {examples}, the squared distance from the intact model's output is {loss}.",
    "regression": "In {examples}, the mean squared error is {loss}.",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Score(Result):
    """How well a model does. `table` has one row for each problem, text, image or clip.

    A problem's `output` is all that the model wrote after the prompt as you gave it.

    Attributes:
        accuracy: Over the whole vocabulary. Without labels, agreement with the intact model; for transcripts, one
            less the word error rate; NaN where nothing is right or wrong.
        loss: In nats: by problem, token, example or character. See `provenance["objective"]`.
        accuracy_interval: A 95% interval.
        loss_interval: A 95% interval.
        predictions: For each problem, the number given, or None if it was no number; or the text given, if the
            answers are text. For each text, the tokens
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
        objective, (low, high), count = self.provenance["objective"], self.accuracy_interval, len(self.table)
        examples = f"{count:,} {'problem' if objective == 'answer' else 'example'}{'s' * (count != 1)}"
        sentences = [_LOSS[objective].format(examples=examples, loss=f"{self.loss:.4g}")]
        if objective in _ACCURACY:
            claim = _ACCURACY[objective].format(examples=examples, share=f"{self.accuracy:.1%}")
            sentences.insert(0, f"{claim} (95% interval: {low:.1%} to {high:.1%}).")
        if self.metric is not None:
            sentences.append(f"The metric's mean is {self.metric:.4g}.")
        if self.provenance.get("top_token_only"):
            sentences.append("Only the top token is scored, and not whether the answer ends there.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The ten examples with the highest loss."""
        return self.table.nlargest(10, "loss")

    def figure(self) -> Figure:
        if "error" in self.table:
            return charts.error_histogram(self.table, title="Prediction minus answer")
        return charts.histogram(self.table, "loss", title="Loss by example")


def score_of(dataset: Dataset, metric: Metric | None, is_part: bool) -> Score:
    """Unless the dataset `is_part` of the data, a text with nothing to score keeps its row."""
    measure, facts = observer_of(dataset, metric, bare=True), dataset.facts()

    def observe(batch: Any, logits: Tensor) -> Measures:
        measures = measure(batch, logits) if measure else {}
        if isinstance(dataset, Samples):
            measures["predicted"] = _predicted(dataset, batch, logits)
        return measures

    by_row = score(dataset, {INTACT: ()}, "Scoring", observe)[INTACT]
    if isinstance(dataset, ProblemSet):
        scores, (table, predictions) = by_row, _by_problem(dataset, by_row)
        may_go_on = not dataset.decodes and not dataset.spelling.ids
        facts |= {"objective": dataset.objective, "decode": dataset.decodes, "top_token_only": may_go_on}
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
        notes=notes_on(dataset, by_row, competence=not facts["active"]),
    )


def _by_problem(problems: ProblemSet, scores: Scores) -> tuple[pd.DataFrame, list[Any]]:
    columns = {
        "prompt": problems.prompts,
        "answer": problems.answers,
        "output": [problems.text_of(ids) for ids in scores["written"]],
        "prediction": scores["given"],
    }
    if isinstance(problems.answers[0], int):
        columns |= {
            "prediction": scores["predicted"].numpy(),
            "error": (scores["predicted"] - scores["answer"]).numpy(),
        }
    return pd.DataFrame(columns).assign(correct=scores.hits.bool().numpy(), loss=scores.loss.numpy()), scores["given"]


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
