"""The fewest periods in the final logits that still give the answers."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import competence_notes
from mechfourier.engine.legacy import over_prompts
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.transform import band_limited, transform
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts

_CANDIDATES = 40
_CONTROLS = 10


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MinimalPeriods(Result):
    """The chosen periods, with the accuracy among the numbers as each is added.

    `accuracy` is on the test problems with only the periods so far, `excluded_accuracy` with all but them, and
    `control_accuracy` with as many random ones.

    Attributes:
        periods: The whole set.
        full_accuracy: The test accuracy among the numbers with every period.
    """

    title = "Smallest set of periods"

    periods: list[float]
    full_accuracy: float

    def summary(self) -> str:
        last = self.table.iloc[-1]
        return (
            f"{len(self.periods)} periods ({', '.join(f'{period:.4g}' for period in self.periods)}) give "
            f"{last.accuracy:.1%} on the test problems, against {self.full_accuracy:.1%} for all of them and "
            f"{last.control_accuracy:.1%} for as many random ones."
        )

    def figure(self) -> Figure:
        names = {"accuracy": "only these", "excluded_accuracy": "all but these", "control_accuracy": "random periods"}
        table = charts.series(self.table.assign(added=self.table["period"].map("+ {:.5g}".format)), names, "accuracy")
        labels = {"added": "period added", "accuracy": "test accuracy among the numbers"}
        return charts.chart(
            "line", table, "added", "accuracy", color="series", labels=labels, percent=True, title=self.title
        )


def smallest_set(logits: Float[Tensor, "problem number"], answers: Int[Tensor, " problem"], keep: float) -> list[int]:
    """Add the component that lowers the loss most until enough is kept, then drop any that is not needed."""

    def enough(components: list[int]) -> bool:
        return bool(components) and int((band_limited(logits, components).argmax(1) == answers).sum()) >= needed

    needed = keep * int((logits.argmax(1) == answers).sum())
    waiting = (transform(logits).abs().mean(0).argsort(descending=True) + 1).tolist()
    chosen: list[int] = []
    while waiting and not enough(chosen):
        best = min(
            waiting[:_CANDIDATES], key=lambda k: float(cross_entropy(band_limited(logits, [*chosen, k]), answers))
        )
        chosen.append(best)
        waiting.remove(best)
    for k in reversed(chosen):
        if enough(rest := [other for other in chosen if other != k]):
            chosen = rest
    return chosen


def minimal_periods(
    model: Any, validation: Problems, test: Problems, *, keep: float = 0.95, numbers: Numbers = None, seed: int = 0
) -> MinimalPeriods:
    """A set of periods in the final logits that keeps this share of the accuracy, and from which none can be dropped.

    It is chosen on `validation` by greedy search, so a smaller set may exist, and scored on `test`.
    """
    if not 0 < keep <= 1:
        raise InputError(f"keep={keep!r} must be above 0 and at most 1.")
    backend = backend_of(model)
    space = NumberSpace(backend, numbers)
    (known, known_answers, _), (logits, answers, notes) = (
        _final_logits(backend, space, part, numbers) for part in (validation, test)
    )
    if shared := len(set(validation.prompts) & set(test.prompts)):
        notes.append(f"{shared:,} test problems are also validation problems, so the test accuracy is too hopeful.")
    chosen, rng, rows = smallest_set(known, known_answers, keep), random.Random(seed), []

    def right(components: list[int]) -> Tensor:
        return (band_limited(logits, components).argmax(1) == answers).double()

    for size, k in enumerate(chosen, 1):
        kept = chosen[:size]
        on_validation = float((band_limited(known, kept).argmax(1) == known_answers).double().mean())
        controls = torch.stack([right(rng.sample(space.components, size)) for _ in range(_CONTROLS)])
        rows.append(
            {
                "period": space.cycle / k,
                "component": k,
                "validation_accuracy": on_validation,
                **rate_columns("accuracy", right(kept)),
            }
            | {"excluded_accuracy": float(right([other for other in space.components if other not in kept]).mean())}
            | {"control_accuracy": float(controls.mean())}
        )
    facts = {"validation": len(known), "examples": len(logits), "keep": keep, "seed": seed}
    return MinimalPeriods(
        table=pd.DataFrame(rows),
        periods=[space.cycle / k for k in chosen],
        full_accuracy=float(right(space.components).mean()),
        provenance=provenance(**model_facts(backend), **space.facts(), **facts),
        notes=notes + competence_notes(backend, right(space.components)),
    )


def _final_logits(
    backend: Backend, space: NumberSpace, problems: Problems, numbers: Numbers
) -> tuple[Tensor, Tensor, list[str]]:
    """For the problems whose answer is inside the transform's window: their logits and that answer's place."""
    chosen, last = one_token_answers(backend, problems, numbers), backend.last_residual
    places = chosen.answers - space.start
    if not (inside := (places >= 0) & (places < space.size)).any():
        raise InputError(
            f"No answer lies in the number space, which runs from {space.start} to {space.start + space.size - 1}."
        )

    def work(batch: PromptBatch) -> Tally:
        residual = batch.run(points=[last], logits=False).states[last]
        return Tally(rows={"logits": space.residual_logits(residual)[:, : space.size]})

    logits = over_prompts(backend, chosen.prompts, work, "Final logits", origin=chosen.origin).rows["logits"]
    outside = int((~inside).sum())
    return (
        logits[inside],
        places[inside],
        chosen.notes + [f"{outside:,} answers lie outside the window."] * bool(outside),
    )
