"""The MLP neurons that write a period."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import MAX_INDICES, Edit, Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.scoring import notes_on
from mechfourier.engine.tally import Tally
from mechfourier.evaluation.evidence import CONTROL_EXAMPLES, Trial, check_control_examples, removal_table, weigh
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace, period_of, wave_name
from mechfourier.fourier.splits import choosing_and_scoring, overlap_notes
from mechfourier.interventions.controls import DRAWS, Draws, Units, random_units
from mechfourier.interventions.intervention import OnUnits
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.readout import require_linear_writers
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PeriodNeurons(Result):
    """Every MLP neuron, those that help the answer most through one period first.

    `magnitude` is the mean amplitude that a neuron writes at that period, `logit` what this wave adds to the
    answer's logit, and `share` that over all neurons' total. The neurons that were `zeroed` are the top ones on other
    problems than those that score their removal.

    Attributes:
        removal: Scores intact, without the top neurons, and without as many random ones from the same layers. The last
            is the mean of the draws, with their range.
        draws: Every draw, after the real removal on the same problems.
    """

    title = "Neurons that write a period"
    glossary: ClassVar = {
        "magnitude": ("number", "The mean amplitude that the neuron writes at this period."),
        "logit": ("change", "What that wave adds to the answer's logit."),
        "share": ("share", "The neuron's part of what all neurons add through this period."),
        "zeroed": ("label", "Whether it is among the top ones on the problems that chose which to remove."),
    }

    removal: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        intact, without, control = (self.removal.iloc[row] for row in range(3))
        top = self.overview()
        share = self.provenance.get("held_out_share", top["share"].sum())
        opening = (
            f"The top {len(top)} of {len(self.table):,} neurons give {share:.0%} of what {self._wave()} adds to the "
            f"answer through the MLPs. Without them accuracy goes from {intact.accuracy:.1%} to {without.accuracy:.1%}"
        )
        if pd.notna(control.accuracy):
            opening += f", and without random ones to {control.accuracy:.1%}"
        if "p_value" not in without:
            return f"{opening}."
        return f"{opening}. {verdict({'their removal': without.p_value}, beats='random neurons')}"

    def overview(self) -> pd.DataFrame:
        return self.table.head(self.provenance["top"])

    def figure(self) -> Figure:
        table = self.overview()
        table = table.assign(name=table["layer"].astype(str) + "." + table["neuron"].astype(str))
        labels = {"name": "layer.neuron", "logit": "added to the answer's logit"}
        return charts.chart("bar", table, "name", "logit", labels=labels, title=f"Neurons that write {self._wave()}")

    def figures(self) -> list[Figure]:
        return [self.figure()] if self.draws.empty else [self.figure(), self.control_figure()]

    def control_figure(self) -> Figure:
        """The rise in loss without the top neurons, in front of the random draws."""
        if self.draws.empty:
            raise InputError("This result holds no draws. Run it with controls=19.")
        title = f"Removing the neurons that write {self._wave()}"
        return beside_draws(self.removal.iloc[1:2], self.draws, "removed", "damage", label="rise in loss", title=title)

    def _wave(self) -> str:
        return wave_name(self.provenance, self.provenance["period"])


def period_neurons(
    model: Any,
    problems: Problems,
    period: float | None = None,
    *,
    component: int | None = None,
    top: int = 20,
    validation: Problems | None = None,
    layers: Indices | None = None,
    numbers: Numbers = None,
    controls: int = DRAWS,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> PeriodNeurons:
    """Rank the MLP neurons by what they add to the answer through one period, then zero the `top` ones to check.

    Args:
        model: A TransformerLens decoder.
        problems: What to read and to score. Those whose answer is several tokens are left out, with a note.
        period: The period, on a bin or between two.
        component: The wave by its index instead, which for a modular model is its frequency.
        top: How many neurons to zero.
        validation: Other problems, on which those neurons are chosen. Without them, half of `problems` choose, and
            the other half score the removal.
        layers: The layers whose neurons are ranked. By default, all.
        numbers: The number space, as in `fourier_lens`.
        controls: How many times as many random neurons are zeroed instead.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems choose.
    """
    check_count("top", top, 1, MAX_INDICES)
    check_control_examples(control_examples)
    backend, draws = backend_of(model), Draws(controls, seed)
    space = NumberSpace(backend, numbers, problems=problems)
    frequency, *more = space.frequencies(period, component)
    if more:
        raise InputError("This lists several waves. Neurons are ranked for one period at a time, or one component.")
    require_linear_writers(backend, "neuron")
    points, chosen = backend.points(["neuron"], layers), one_token_answers(backend, problems, space.spelling)
    others = None if validation is None else one_token_answers(backend, validation, space.spelling).prompts
    choosing, scored = choosing_and_scoring(chosen.prompts, others, seed, len(chosen.prompts) // 2)
    on_choosing, on_scored = (_totals(backend, space, frequency, points, part) for part in (choosing, scored))
    best = on_choosing["logit"].nlargest(top).index

    table = (on_scored if others is not None else on_scored + on_choosing) / len(chosen.prompts)
    table = table.assign(share=table["logit"] / table["logit"].sum(), zeroed=table.index.isin(best))
    neurons = {
        point: tuple(neuron for layer, neuron in best if layer == point.layer)
        for point in points
        if point.layer in best.get_level_values("layer")
    }
    random = [[_zeroed(units)] for units in random_units(backend, neurons, draws)]
    trials = {"top": Trial([_zeroed(neurons)], {"units": random})}
    evidence = weigh(scored, trials, "Removing neurons", control_examples=control_examples)
    made = provenance(
        **(scored.facts() | {"examples": len(chosen.prompts)}),
        **space.facts(),
        period=period_of(space, frequency),
        top=top,
        chosen_on=len(choosing),
        scored_on=len(scored),
        held_out_share=on_scored["logit"][best].sum() / on_scored["logit"].sum(),
        controls=controls,
        seed=seed,
    )
    notes = space.notes + chosen.notes + overlap_notes(choosing, scored) + notes_on(scored, evidence.intact)
    return PeriodNeurons(
        table=table.reset_index().sort_values("logit", ascending=False, ignore_index=True),
        removal=removal_table(evidence, "top", "units"),
        draws=evidence.draws_table(lambda name: {"removed": name}),
        provenance=made,
        notes=list(dict.fromkeys(notes + evidence.notes())),
    )


def _totals(
    backend: Backend, space: NumberSpace, frequency: float, points: tuple[Point, ...], problems: ProblemSet
) -> pd.DataFrame:
    """For each layer and neuron: its `magnitude` and its `logit`, summed over the problems."""
    last, rows = backend.last_residual, space.coefficient_rows([frequency])[0]
    wave = space.waves([frequency], torch.tensor(problems.targets) - space.start)[0]

    def work(batch: PromptBatch) -> Tally:
        states = batch.run(points=(*points, last), logits=False).states
        active = torch.cat([states[point].cpu() for point in points], dim=1).double() / space.scale(states[last]).cpu()
        return Tally({"size": active.abs().sum(0), "aligned": wave[:, batch.rows] @ active})

    sums = problems.total(work, "Neurons").sums
    writes = torch.cat([backend.projection(point).cpu().double() @ rows.T for point in points])
    index = [(point.layer, neuron) for point in points for neuron in range(backend.units(point))]
    columns = {"magnitude": sums["size"] * writes.norm(dim=1), "logit": (sums["aligned"].T * writes).sum(1)}
    return pd.DataFrame(
        {name: values.numpy() for name, values in columns.items()},
        index=pd.MultiIndex.from_tuples(index, names=["layer", "neuron"]),
    )


def _zeroed(neurons: Units) -> Edit:
    def zero(x: Tensor, _point: Point) -> Tensor:
        return torch.zeros_like(x)

    return Edit(tuple(neurons), OnUnits(zero, neurons), "last")
