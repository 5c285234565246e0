"""What a model still knows with only one period left."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Edit
from mechfourier.core.errors import InputError
from mechfourier.core.projection import null_projection
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.legacy import Judge, Outcomes, over_prompts, prepare
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.states import mean_states
from mechfourier.engine.tally import Tally
from mechfourier.fourier.filters.maps import constraint
from mechfourier.fourier.space import NumberSpace, Periods
from mechfourier.fourier.transform import band_limited
from mechfourier.interventions.directions import Applied
from mechfourier.interventions.intervention import MODULES
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts, suspended
from mechfourier.plots import charts

_FINAL_LOGITS = "final logits"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SinglePassAnalysis(Result):
    """For each `period`, kept `where`: `accuracy` modulo the `modulus` in which that wave repeats, against `chance`.

    `numbers` is the share of predictions that are numbers at all. `median_error` and `error_spread` (a standard
    deviation) are of those that are, and mean something only for the longest period.

    Attributes:
        errors: Each prediction's error with only the longest of the periods kept.
    """

    title = "One period at a time"

    errors: pd.DataFrame

    def summary(self) -> str:
        final = self.table[self.table["where"] == _FINAL_LOGITS].sort_values("period")
        kept = ", ".join(
            f"{row.accuracy:.0%} modulo {row.modulus} from period {row.period:g}" for row in final.itertuples()
        )
        return (
            f"In the final logits alone: {kept}. The longest misses by a median of {final['median_error'].iloc[-1]:g}."
        )

    def figure(self) -> Figure:
        chance = self.table.drop_duplicates("period")[["period", "chance"]].rename(columns={"chance": "accuracy"})
        table = pd.concat([self.table, chance.assign(where="random guess")])
        labels = {"accuracy": "accuracy modulo the period", "period": "period kept"}
        table["period"] = table["period"].map("{:g}".format)
        return charts.chart(
            "bar", table, "period", "accuracy", color="where", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        return [self.figure(), self.error_figure()]

    def error_figure(self, *, where: str = _FINAL_LOGITS) -> Figure:
        """The spread of the errors with only the longest period kept."""
        title = f"Errors with only period {self.table['period'].max():g} kept in {where}"
        return charts.error_histogram(self.errors[self.errors["where"] == where], title=title)


def single_pass_analysis(
    model: Any,
    problems: Problems,
    *,
    periods: Periods | None = None,
    mean_from: Problems | None = None,
    numbers: Numbers = None,
) -> SinglePassAnalysis:
    """Keep one period at a time: in every module as the paper does, likewise with each one's mean, and in the logits.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        periods: By default 2, 5, 10 (those that fall on bins) and the longest.
        mean_from: Other problems, for the modules' means. By default every fourth problem is set aside for that.
        numbers: As in `fourier_lens`.
    """
    backend = backend_of(model)
    space, notes = NumberSpace(backend, numbers), []
    usual = [period for period in (2, 5, 10, space.cycle) if space.cycle % period == 0]
    components = space.choose(usual if periods is None else periods)
    if mean_from is None:
        if len(prepare(backend, problems, numbers).rows) < 2:
            raise InputError("One problem is too few to set some aside for the mean. Give more, or mean_from=.")
        mean_from, problems = problems[::4], problems[[row for row in range(len(problems)) if row % 4]]
    found, points, last = (
        prepare(backend, problems, numbers),
        backend.points(MODULES),
        backend.last_residual,
    )
    edits: dict[tuple[int, str], Edit] = {}
    try:
        maps = [null_projection(constraint(space, [k for k in space.components if k != kept])) for kept in components]
    except InputError as refusal:
        notes.append(f"Only the final logits are filtered. {refusal}")
    else:
        with suspended(backend):
            means = mean_states(prepare(backend, mean_from, space.spelling), points)
        for kept, linear in zip(components, maps, strict=True):
            edits[kept, "every module"] = Edit(points, Applied(linear), "last")
            edits[kept, "every module, mean kept"] = Edit(points, Applied(linear, means), "last")
    judge = Judge(backend, problems, found)

    def work(batch: PromptBatch) -> Tally:
        logits = space.residual_logits(batch.run(points=[last], logits=False).states[last])[:, : space.size]
        tally = judge.tally(batch, [(), *([edit] for edit in edits.values())])
        tally.rows["crest"] = torch.stack([band_limited(logits, [kept]).argmax(-1) for kept in components], dim=1)
        return tally

    total = over_prompts(backend, found.rows, work, "Single periods", trial=list(edits.values())[-1:])
    outcomes = Outcomes.of(total, problems)
    predicted = dict(zip(edits, outcomes.predicted.T[1:], strict=True))
    predicted |= {
        (kept, _FINAL_LOGITS): crest + space.start
        for kept, crest in zip(components, total.rows["crest"].T, strict=True)
    }
    rows, errors = [], []
    for (kept, where), prediction in sorted(predicted.items(), key=lambda item: -item[0][0]):
        error, modulus = (
            prediction - outcomes.answers,
            space.cycle // int(torch.gcd(*torch.tensor([space.cycle, kept]))),
        )
        numeric = pd.Series(error.numpy()).dropna()
        rows.append(
            {
                "period": space.cycle / kept,
                "where": where,
                "modulus": modulus,
                **rate_columns("accuracy", error % modulus == 0),
            }
            | {"chance": 1 / modulus, "numbers": len(numeric) / len(error)}
            | {"median_error": numeric.abs().median(), "error_spread": numeric.std()}
        )
        if kept == min(components):
            errors.append(pd.DataFrame({"where": where, "error": error.numpy()}))
    return SinglePassAnalysis(
        table=pd.DataFrame(rows),
        errors=pd.concat(errors, ignore_index=True),
        provenance=provenance(
            **model_facts(backend), **space.facts(), examples=len(problems), mean_from=len(mean_from)
        ),
        notes=notes + outcomes.notes(backend),
    )
