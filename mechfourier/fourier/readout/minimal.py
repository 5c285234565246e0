"""The fewest periods in the final logits that still give the answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import ratio_interval
from mechfourier.core.tables import shown
from mechfourier.core.verdicts import (
    Contest,
    check_controls,
    draw_in_rounds,
    judged,
    listed,
    untested,
    verdict_sentences,
)
from mechfourier.data import Problems
from mechfourier.fourier.readout.final import answered_inside
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace, wave_name
from mechfourier.fourier.transform import band_limited, transform
from mechfourier.plots import charts
from mechfourier.plots.theme import CONTROL
from mechfourier.study import Numbers, Scores, Study

_CANDIDATES = 40
_MOST_NAMED = 12
_ROUNDING = 1e-5
_SIGNS = {"loss": -1, "excluded_loss": 1}
"""A set matters if keeping it gives a low loss, and leaving it out a high one."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MinimalPeriods(Result):
    """The chosen periods, with the accuracy among the numbers as each is added.

    `accuracy` is on the test problems with only the periods so far, and `accuracy_change` is paired with all periods.
    `excluded_accuracy` is with all but them. `control_accuracy` is the mean with as many random ones, with the range
    of the draws. `p_value`, `q_value` and `verdict` are for giving a lower loss than those. With `excluded_` before
    them, they are for giving a higher one when left out.

    Attributes:
        periods: The whole set.
        full_accuracy: The test accuracy among the numbers with every period.
        draws: For each `size` of the set, every draw after the real set.
    """

    title = "Smallest set of periods"
    glossary: ClassVar = {
        "validation_accuracy": ("share", "The accuracy on the problems that chose the periods."),
        "accuracy": ("share", "The test accuracy, among the numbers, with only the periods down to this row."),
        "excluded_accuracy": ("share", "The test accuracy with all periods but those."),
        "control_accuracy": ("share", "The mean test accuracy with as many random periods."),
    }

    periods: list[float]
    full_accuracy: float
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        last = self.table.iloc[-1]
        waves = [wave_name(self.provenance, period).split()[1] for period in self.periods]
        by = "frequency" if self.provenance.get("circular") else "period"
        verdicts = {"keeping only these": last.verdict, "removing them": last.excluded_verdict}
        return (
            f"With only {by} {listed(waves, _MOST_NAMED)} in its logits, the model gets {last.accuracy:.1%} right. "
            f"With all waves it gets {self.full_accuracy:.1%}, and without these {last.excluded_accuracy:.1%}. "
            f"{verdict_sentences(verdicts, beats='as many random waves')}"
        )

    def overview(self) -> pd.DataFrame:
        names = ["frequency"] if "frequency" in self.table else ["period", "component"]
        names += ["validation_accuracy", "accuracy", "excluded_accuracy", "control_accuracy", "q_value", "verdict"]
        return shown(self.table, names)

    def figure(self) -> Figure:
        added = [f"+ {wave_name(self.provenance, period).split()[1]}" for period in self.table["period"]]
        names = {"accuracy": "only these", "excluded_accuracy": "all but these", "control_accuracy": "random ones"}
        table, wave = self.table.assign(added=added), "frequency" if self.provenance.get("circular") else "period"
        labels = {"added": f"{wave} added", "accuracy": "test accuracy among the numbers"}
        title = "Smallest set of frequencies" if wave == "frequency" else self.title
        figure = charts.lines(table, "added", names, "accuracy", labels=labels, percent=True, title=title)
        if not self.draws.empty:
            draws, marker = self.draws.query("control != 'real'"), {"color": CONTROL, "size": 5, "opacity": 0.5}
            places = [added[size - 1] for size in draws["size"]]
            figure.add_scatter(x=places, y=draws["accuracy"], mode="markers", marker=marker, name="each random draw")
        return figure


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
    model: Any,
    validation: Problems,
    test: Problems,
    *,
    keep: float = 0.95,
    numbers: Numbers = None,
    controls: int | None = None,
    seed: int = 0,
) -> MinimalPeriods:
    """A set of periods in the final logits that keeps a share of the accuracy, and from which none can be dropped.

    The search is greedy, so a smaller set may exist.

    Args:
        model: A TransformerLens decoder.
        validation: The problems on which the set is chosen.
        test: The problems on which it is scored.
        keep: The share of the right answers that the set must keep.
        numbers: The number space, as in `fourier_lens`.
        controls: How many random sets of each size are drawn. By default they come in rounds, as the verdicts need.
        seed: Fixes the random sets.
    """
    if not isinstance(keep, Real) or not 0 < keep <= 1:
        raise InputError(f"keep={keep!r} must be above 0 and at most 1.")
    check_controls(controls)
    study = Study(model, test, numbers, seed=seed)
    space = NumberSpace(study, edited=True)
    (choosing, _), (study, notes) = map(one_token_answers, study.split(validation))
    known, held_out = _Logits.of(choosing, space), _Logits.of(study, space)
    chosen, full = smallest_set(known.logits, known.places, keep), held_out.scores(space.components)
    verdicts, draws = _against_random_sets(study, held_out, chosen, controls)
    rows = []
    for size, k in enumerate(chosen, 1):
        scores, drawn = held_out.scores(chosen[:size]), draws["accuracy"][draws["size"] == size][1:]
        row = space.wave_columns(k) | {"component": k, "validation_accuracy": known.scores(chosen[:size]).accuracy}
        row |= scores.columns() | scores.change_columns(full)
        row["excluded_accuracy"] = held_out.without(chosen[:size]).accuracy
        row["control_accuracy"] = drawn.mean()
        row |= {"control_accuracy_min": drawn.min(), "control_accuracy_max": drawn.max()}
        excluded = {f"excluded_{name}": value for name, value in verdicts[size, "excluded_loss"].items()}
        rows.append(row | verdicts[size, "loss"] | excluded)
    if outside := len(study) - len(held_out.places):
        notes.append(f"{outside:,} answers lie outside the window.")
    top = torch.tensor(space.spelling.token_ids)[held_out.logits.argmax(1)]
    facts = {"validation": len(known.places), "examples": len(held_out.places), "keep": keep, "controls": controls}
    return MinimalPeriods(
        table=pd.DataFrame(rows),
        periods=[space.cycle / k for k in chosen],
        full_accuracy=full.accuracy,
        draws=pd.DataFrame() if controls == 0 else draws,
        provenance=study.provenance(**space.facts(), **facts),
        notes=space.notes + notes + held_out.study.notes_on(top),
    )


@dataclass(frozen=True)
class _Logits:
    """The final logits of the problems whose answer is inside the transform's window, and that answer's place."""

    study: Study
    logits: Float[Tensor, "problem number"]
    places: Int[Tensor, " problem"]

    @classmethod
    def of(cls, study: Study, space: NumberSpace) -> "_Logits":
        if not (inside := space.places(study.answers)[1]).any():
            raise InputError(
                f"No answer lies in the number space, which runs from {space.start} to {space.start + space.size - 1}."
            )
        study = study.take(inside.nonzero()[:, 0])
        return cls(study, *answered_inside(study, space))

    def scores(self, components: Sequence[int]) -> Scores:
        """Among the numbers, with only these components."""
        kept, ones = band_limited(self.logits, list(components)), torch.ones(len(self.places), dtype=torch.float64)
        loss = cross_entropy(kept, self.places, reduction="none").double()
        return Scores(loss, ones, (kept.argmax(1) == self.places).double(), ones)

    def without(self, components: Sequence[int]) -> Scores:
        return self.scores(sorted(set(range(1, self.logits.shape[1] // 2 + 1)) - set(components)))


def _against_random_sets(
    study: Study, logits: _Logits, chosen: list[int], controls: int | None
) -> tuple[dict[Any, dict[str, Any]], pd.DataFrame]:
    """For each size of the set: the verdicts on its "loss" and its "excluded_loss", and the table of its draws."""
    every, groups = range(1, logits.logits.shape[1] // 2 + 1), dict[int, list[tuple[int, ...]]]()

    @cache
    def measures(group: tuple[int, ...]) -> dict[str, float]:
        kept, rest = logits.scores(group), logits.without(group)
        excluded = {"excluded_accuracy": rest.accuracy, "excluded_loss": rest.mean_loss}
        return {"accuracy": kept.accuracy, "loss": kept.mean_loss, **excluded}

    def draw(names: list[Any], count: int) -> None:
        for size, measure in names:
            groups[size][1:] = map(tuple, study.draws(count).subsets(("kept", size), every, size, chosen[:size]))
            effects = [_SIGNS[measure] * measures(own)[measure] for own in groups[size][1:]]
            contests[size, measure].draws["components"] = effects

    contests = {}
    for size in range(1, len(chosen) + 1):
        groups[size] = [real := tuple(chosen[:size])]
        gains = {
            "loss": logits.scores([]).loss - logits.scores(real).loss,
            "excluded_loss": logits.without(real).loss - logits.without([]).loss,
        }
        for measure, gain in gains.items():
            low = ratio_interval(gain, torch.ones_like(gain))[1]
            contests[size, measure] = Contest(
                _SIGNS[measure] * measures(real)[measure], None if math.isnan(low) else low > 0, _ROUNDING
            )
    draw_in_rounds(contests, draw, controls)
    draws = [
        {"size": size, "control": "components" if number else "real", "draw": max(number - 1, 0), **measures(group)}
        for size, own in groups.items()
        for number, group in enumerate(own)
    ]
    return dict.fromkeys(contests, untested()) if controls == 0 else judged(contests), pd.DataFrame(draws)
