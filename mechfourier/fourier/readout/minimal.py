"""The fewest periods in the final logits that still give the answers."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import p_value
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import competence_notes
from mechfourier.engine.scoring import Scores
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.readout.final import final_logits, places_of
from mechfourier.fourier.readout.selection import Selection, one_token_answers
from mechfourier.fourier.space import NumberSpace, wave_name
from mechfourier.fourier.splits import overlap_notes
from mechfourier.fourier.transform import band_limited, transform
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts
from mechfourier.plots.theme import CONTROL

_CANDIDATES = 40
_MOST_NAMED = 12
_ROUNDING = 1e-5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MinimalPeriods(Result):
    """The chosen periods, with the accuracy among the numbers as each is added.

    `accuracy` is on the test problems with only the periods so far, and `accuracy_change` is paired with all periods.
    `excluded_accuracy` is with all but them. `control_accuracy` is the mean with as many random ones, with the range
    of the draws. `p_value` is how often those give as low a loss, and `excluded_p_value` how often leaving them out
    gives as high a one.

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
        "p_value": ("p_value", "How often as many random periods give as low a loss."),
    }

    periods: list[float]
    full_accuracy: float
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        last = self.table.iloc[-1]
        waves = [wave_name(self.provenance, period).split()[1] for period in self.periods[:_MOST_NAMED]]
        if len(self.periods) > _MOST_NAMED:
            waves.append(f"{len(self.periods) - _MOST_NAMED} more")
        by = "frequency" if self.provenance.get("circular") else "period"
        opening = (
            f"The set of {len(self.periods)} (by {by}: {', '.join(waves)}) gives {last.accuracy:.1%} on the test "
            f"problems, against {self.full_accuracy:.1%} for all waves"
        )
        if "p_value" not in last:
            return f"{opening} and {last.control_accuracy:.1%} for as many random ones."
        findings = {
            "keeping only these": last.p_value,
            f"removing them, which leaves {last.excluded_accuracy:.1%}": last.excluded_p_value,
        }
        return f"{opening}. {verdict(findings, beats='as many random waves')}"

    def overview(self) -> pd.DataFrame:
        names = ["frequency"] if "frequency" in self.table else ["period", "component"]
        names += ["validation_accuracy", "accuracy", "accuracy_low", "accuracy_high"]
        return self.table.filter([*names, "excluded_accuracy", "control_accuracy", "p_value"])

    def figure(self) -> Figure:
        added = [f"+ {wave_name(self.provenance, period).split()[1]}" for period in self.table["period"]]
        names = {"accuracy": "only these", "excluded_accuracy": "all but these", "control_accuracy": "random ones"}
        table = charts.series(self.table.assign(added=added), names, "accuracy")
        wave = "frequency" if self.provenance.get("circular") else "period"
        labels = {"added": f"{wave} added", "accuracy": "test accuracy among the numbers"}
        title = "Smallest set of frequencies" if wave == "frequency" else self.title
        figure = charts.chart(
            "line", table, "added", "accuracy", color="series", labels=labels, percent=True, title=title
        )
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
    controls: int = DRAWS,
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
        controls: How many random sets of each size are drawn.
        seed: Fixes the random sets.
    """
    if not isinstance(keep, Real) or not 0 < keep <= 1:
        raise InputError(f"keep={keep!r} must be above 0 and at most 1.")
    backend, draws = backend_of(model), Draws(controls, seed)
    space = NumberSpace(backend, numbers, problems=validation)
    choosing, scored = (one_token_answers(backend, part, space.spelling) for part in (validation, test))
    known, held_out = _Logits.of(space, choosing), _Logits.of(space, scored)
    chosen, full = smallest_set(known.logits, known.places, keep), held_out.scores(space.components)
    rows, drawn = [], []
    for size, k in enumerate(chosen, 1):
        kept, scores = chosen[:size], held_out.scores(chosen[:size])
        groups = [kept, *draws.subsets(("kept", size), space.components, size, kept)]
        measures = pd.DataFrame([held_out.with_and_without(group) for group in groups])
        row = space.frequency_column(k) | {"period": space.cycle / k, "component": k}
        row["validation_accuracy"] = known.scores(kept).accuracy
        rows.append(row | scores.columns() | _control_columns(measures) | scores.change_columns(full))
        labels = {"control": ["real", *("components" for _ in groups[1:])], "draw": [0, *range(len(groups) - 1)]}
        drawn.append(pd.DataFrame({"size": size, **labels, **measures}))
    notes = space.notes + scored.notes + overlap_notes(choosing.prompts, scored.prompts)
    if outside := len(scored.prompts) - len(held_out.places):
        notes.append(f"{outside:,} answers lie outside the window.")
    facts = {"validation": len(known.places), "examples": len(held_out.places), "keep": keep, "controls": controls}
    return MinimalPeriods(
        table=pd.DataFrame(rows),
        periods=[space.cycle / k for k in chosen],
        full_accuracy=full.accuracy,
        draws=pd.concat(drawn, ignore_index=True) if controls else pd.DataFrame(),
        provenance=provenance(**model_facts(backend), **space.facts(), **facts, seed=seed),
        notes=notes + competence_notes(backend, full.hits),
    )


@dataclass(frozen=True)
class _Logits:
    """The final logits of the problems whose answer is inside the transform's window, and that answer's place."""

    logits: Float[Tensor, "problem number"]
    places: Int[Tensor, " problem"]

    @classmethod
    def of(cls, space: NumberSpace, chosen: Selection) -> "_Logits":
        places, inside = places_of(space, chosen.prompts)
        if not inside.any():
            raise InputError(
                f"No answer lies in the number space, which runs from {space.start} to {space.start + space.size - 1}."
            )
        return cls(final_logits(space, chosen.prompts)[inside], places[inside])

    def scores(self, components: list[int]) -> Scores:
        """Among the numbers, with only these components."""
        kept, ones = band_limited(self.logits, components), torch.ones(len(self.places), dtype=torch.float64)
        loss = cross_entropy(kept, self.places, reduction="none").double()
        return Scores(loss, ones, (kept.argmax(1) == self.places).double(), ones)

    def with_and_without(self, components: list[int]) -> dict[str, float]:
        rest = sorted(set(range(1, self.logits.shape[1] // 2 + 1)) - set(components))
        kept, excluded = self.scores(components), self.scores(rest)
        return {
            "accuracy": kept.accuracy,
            "loss": kept.mean_loss,
            "excluded_accuracy": excluded.accuracy,
            "excluded_loss": excluded.mean_loss,
        }


def _control_columns(measures: pd.DataFrame) -> dict[str, float]:
    """From the measures of the real set, and then of each draw."""
    real, draws = measures.iloc[0], measures.iloc[1:]
    return {
        "excluded_accuracy": real["excluded_accuracy"],
        "control_accuracy": draws["accuracy"].mean(),
        "control_accuracy_min": draws["accuracy"].min(),
        "control_accuracy_max": draws["accuracy"].max(),
        "p_value": p_value(-real["loss"], (-draws["loss"]).tolist(), _ROUNDING),
        "excluded_p_value": p_value(real["excluded_loss"], draws["excluded_loss"].tolist(), _ROUNDING),
    }
