"""`mf.evaluate`."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import Interval, proportion_interval, ratio_interval
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.data.tasks import Task
from mechfourier.evaluation.answers import Judge, Metric, call_metric, competence_notes, prepare, spelling_notes
from mechfourier.evaluation.losses import UNLABELLED, intact_output, measure, per_sample, units
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import Tally
from mechfourier.models.forward import forward
from mechfourier.models.hooks import model_facts
from mechfourier.models.prompts import PromptBatch, over_prompts
from mechfourier.models.samples import SampleBatch, Samples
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


def evaluate(
    model: Any,
    data: Any,
    *,
    metric: Metric | None = None,
    numbers: Numbers = None,
    decode: bool = False,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Score:
    """Score a model, under whatever `patched` has made active.

    Texts are scored by masked-LM loss on an encoder and next-token loss on a decoder; labelled data by its labels;
    anything else by divergence from the intact model.

    Args:
        model: A TransformerLens model.
        data: Problems, a list of texts, labelled texts, images, audio, a `Path` or a `datasets` object.
        metric: `metric(logits, targets)`, giving one value for each row: a problem's first answer token, a scored
            token, or a labelled example.
        numbers: For problems, the number space whose spelling the answers use.
        decode: For problems, decode even one-token answers until the number ends, so that "12" followed by "00"
            is not taken for 12. Longer answers always are.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes which tokens are masked.
    """
    if metric is not None and not callable(metric):
        raise InputError(f"metric={metric!r} must be a function of (logits, targets). Accuracy and loss come anyway.")
    anatomy = Anatomy(model)
    if isinstance(data, Problems | Task):
        return _score_problems(anatomy, data, metric, numbers, decode)
    return _score_samples(Samples(anatomy, data, max_tokens=max_tokens, seed=seed), metric)


def _score_problems(anatomy: Anatomy, problems: Any, metric: Metric | None, numbers: Numbers, decode: bool) -> Score:
    found = prepare(anatomy, problems, numbers)
    judge = Judge(anatomy, problems, found, decode=decode)

    def work(batch: PromptBatch) -> Tally:
        measured: dict[str, Tensor] = {}

        def observe(logits: Tensor, targets: Tensor) -> None:
            measured["metric"] = call_metric(metric, logits, targets)  # type: ignore[arg-type]

        outcome = judge.judge(batch, (), observe if metric else None) | measured
        written = [anatomy.tokenizer.decode(ids) for ids in outcome.pop("written")]
        return Tally(rows=outcome, items={"written": written})

    total = over_prompts(anatomy, found.rows, work, "Scoring")
    correct, loss, predicted = (total.rows[name] for name in ("correct", "loss", "predicted"))
    errors = predicted - torch.tensor(problems.answers)
    table = pd.DataFrame({"prompt": found.prompts, "answer": problems.answers, "output": total.items["written"]})
    table = table.assign(prediction=predicted.numpy(), error=errors.numpy(), correct=correct.numpy(), loss=loss.numpy())
    facts = model_facts(anatomy)
    mean_loss, low, high = ratio_interval(loss, torch.ones_like(loss))
    return Score(
        table=table.assign(metric=total.rows["metric"].numpy()) if metric else table,
        accuracy=int(correct.sum()) / len(correct),
        loss=mean_loss,
        accuracy_interval=proportion_interval(int(correct.sum()), len(correct)),
        loss_interval=(low, high),
        predictions=[None if math.isnan(value) else int(value) for value in predicted.tolist()],
        metric=float(total.rows["metric"].mean()) if metric else None,
        provenance=provenance(**facts, examples=len(problems), objective="answer", decode=decode),
        notes=([] if facts["active"] else competence_notes(anatomy, correct))
        + spelling_notes((errors == 0) & ~correct),
    )


def _score_samples(samples: Samples, metric: Metric | None) -> Score:
    anatomy = samples.anatomy
    if metric and samples.objective in (*UNLABELLED, "CTC"):
        raise InputError(f"metric= needs a target for each prediction, and the {samples.objective} loss has none.")

    def work(batch: SampleBatch) -> Tally:
        output = forward(anatomy, batch.inputs)
        reference = intact_output(samples, batch) if samples.objective in UNLABELLED else None
        rows = {name: value.cpu().double() for name, value in measure(samples, batch, output, reference).items()}
        flat, owners = units(output, batch)
        if metric and batch.targets is not None:
            rows["metric"] = per_sample(call_metric(metric, flat, batch.targets.to(flat.device)), owners.cpu(), batch)
        return Tally(rows=rows, items={"predicted": _predicted(samples, batch, flat, owners)})

    total = samples.total(work, "Scoring")
    origin = torch.tensor(samples.origin)
    sums = {name: value.new_zeros(samples.size).index_add(0, origin, value) for name, value in total.rows.items()}
    predictions: list[Any] = [None] * samples.size
    for row, predicted in zip(samples.origin, total.items["predicted"], strict=True):
        predictions[row] = (predictions[row] or []) + predicted if isinstance(predicted, list) else predicted
    table = pd.DataFrame({"example": range(samples.size), "scored": sums["count"].long().numpy()})
    table = table.assign(loss=(sums["loss"] / sums["count"]).numpy(), accuracy=(sums["hits"] / sums["trials"]).numpy())
    used = sums["count"] > 0
    loss, *loss_interval = ratio_interval(sums["loss"][used], sums["count"][used])
    accuracy, low, high = ratio_interval(sums["hits"][used], sums["trials"][used])
    if not math.isnan(accuracy) and bool((sums["trials"] <= 1).all()) and samples.objective != "CTC":
        low, high = proportion_interval(int(sums["hits"].sum()), int(used.sum()))
    return Score(
        table=table.assign(metric=(sums["metric"] / sums["count"]).numpy()) if metric else table,
        accuracy=accuracy,
        loss=loss,
        accuracy_interval=(max(low, 0.0), min(high, 1.0)),
        loss_interval=(loss_interval[0], loss_interval[1]),
        predictions=predictions,
        metric=float(sums["metric"].sum() / sums["count"].sum()) if metric else None,
        provenance=provenance(**samples.facts()),
        notes=samples.notes,
    )


def _predicted(samples: Samples, batch: SampleBatch, output: Tensor, owners: Tensor) -> list[Any]:
    head = samples.anatomy.head
    if head == "none":
        return [None] * len(batch.rows)
    if head == "classifier":
        return (output[:, 0] if output.shape[1] == 1 else output.argmax(-1)).tolist()
    top = output.argmax(-1)
    if head == "ctc" and hasattr(samples.processor, "tokenizer"):
        return [samples.processor.tokenizer.decode(top.tolist())]
    return [top[owners == row].tolist() for row in range(len(batch.rows))]
