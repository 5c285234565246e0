"""The MLP neurons that write a period."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import MAX_INDICES, Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.data import Problems
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace, wave_name
from mechfourier.fourier.top_neurons import silence_top, silencing_sentences
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import CONTROL_EXAMPLES, Batch, Numbers, Study


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PeriodNeurons(Result):
    """Every MLP neuron, those that help the answer most through one period first.

    `magnitude` is the mean amplitude that a neuron writes at that period, `logit` what this wave adds to the
    answer's logit, and `share` that over all neurons' total. The neurons that were `silenced` are the top ones on other
    problems than those that score their removal.

    Attributes:
        removal: A `Sweep`'s table for holding the top neurons at their means, against as many random ones from the same
            layers.
        draws: Every draw, after the real removal on the same problems.
    """

    title = "Neurons that write a period"
    glossary: ClassVar = {
        "magnitude": ("number", "The mean amplitude that the neuron writes at this period."),
        "logit": ("change", "What that wave adds to the answer's logit."),
        "share": ("share", "The neuron's part of what all neurons add through this period."),
        "silenced": ("label", "Whether it is among the top ones on the problems that chose which to remove."),
    }

    removal: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        share = self.provenance["held_out_share"]
        return (
            f"The top {len(self.overview())} of {len(self.table):,} neurons give {share:z.0%} "
            f"of what {self._wave()} adds to the answer through the MLPs. {silencing_sentences(self.removal)}"
        )

    def overview(self) -> pd.DataFrame:
        return self.table.head(self.provenance["top"])

    def figure(self) -> Figure:
        label, title = "added to the answer's logit", f"Neurons that write {self._wave()}"
        return charts.neuron_bars(self.overview(), "logit", label, title=title)

    def figures(self) -> list[Figure]:
        return [self.figure()] if self.draws.empty else [self.figure(), self.control_figure()]

    def control_figure(self) -> Figure:
        """The rise in loss without the top neurons, in front of the random draws."""
        if self.draws.empty:
            raise InputError("This result holds no draws. Run it with controls=19.")
        title = f"Removing the neurons that write {self._wave()}"
        return beside_draws(self.removal.iloc[1:2], self.draws, "removed", "damage", title=title)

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
    controls: int | None = None,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> PeriodNeurons:
    """Rank the MLP neurons by what they add to the answer through one period, then silence the `top` ones to check.

    Args:
        model: A TransformerLens decoder.
        problems: What to read and to score. Those whose answer is several tokens are left out, with a note.
        period: The period, on a bin or between two.
        component: The wave by its index instead, which for a modular model is its frequency.
        top: How many neurons to hold at their means.
        validation: Other problems, on which those neurons are chosen. Without them, half of `problems` choose, and
            the other half score the removal.
        layers: The layers whose neurons are ranked. By default, all.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems choose.
    """
    check_count("top", top, 1, MAX_INDICES)
    study = Study(model, problems, numbers, seed=seed)
    space = NumberSpace(study, edited=True)
    frequency, *more = space.frequencies(period, component)
    if more:
        raise InputError("This lists several waves. Neurons are ranked for one period at a time, or one component.")
    study.require_sum("neuron")
    points, (study, notes) = study.parts.points(["neuron"], layers), one_token_answers(study)
    choosing, testing = study.split(validation, share=0.5)
    choosing = one_token_answers(choosing)[0]
    on_choosing, on_testing = (_totals(part, space, frequency, points) for part in (choosing, testing))
    merits = {point: torch.tensor(on_choosing["logit"][point.layer].to_numpy()) for point in points}
    chosen, evidence = silence_top(choosing, testing, merits, top, controls=controls, control_examples=control_examples)

    best = [(point.layer, neuron) for point, neuron in chosen]
    table = (on_testing if validation is not None else on_testing + on_choosing) / len(study)
    table = table.assign(share=table["logit"] / table["logit"].sum(), silenced=table.index.isin(best))
    facts = {"period": space.period_of(frequency), "top": top, "chosen_on": len(choosing), "scored_on": len(testing)}
    facts["held_out_share"] = on_testing["logit"][best].sum() / on_testing["logit"].sum()
    return PeriodNeurons(
        table=table.reset_index().sort_values("logit", ascending=False, ignore_index=True),
        removal=evidence.table({"removed": "none"}),
        draws=evidence.draws({"removed": "none"}),
        provenance=study.provenance(**space.facts(), **facts, controls=controls),
        notes=list(dict.fromkeys(space.notes + notes + evidence.notes)),
    )


def _totals(study: Study, space: NumberSpace, frequency: float, points: tuple[Point, ...]) -> pd.DataFrame:
    """For each layer and neuron: its `magnitude` and its `logit`, summed over the problems."""
    parts, rows = study.parts, space.coefficient_rows([frequency])[0]
    wave = space.waves([frequency], space.places(study.answers)[0])[0]

    def sums(batch: Batch) -> tuple[Tensor, Tensor]:
        active = torch.cat([batch[point].cpu() for point in points], dim=1).double()
        active /= space.scale(batch[parts.last_residual]).cpu()
        return active.abs().sum(0), wave[:, batch.rows] @ active

    size, aligned = study.total(sums, sites=[*points, parts.last_residual], label="Neurons")
    writes = torch.cat([parts.projection(point).cpu().double() @ rows.T for point in points])
    index = [(point.layer, neuron) for point in points for neuron in range(parts.units(point))]
    columns = {"magnitude": (size * writes.norm(dim=1)).numpy(), "logit": (aligned.T * writes).sum(1).numpy()}
    return pd.DataFrame(columns, index=pd.MultiIndex.from_tuples(index, names=["layer", "neuron"]))
