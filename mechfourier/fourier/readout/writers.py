"""Inside the modules: the heads and the neurons that write each period."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import einsum
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import competence_notes
from mechfourier.engine.legacy import over_prompts, run_conditions
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.spectra import Spectra, readout_fields, sums_of, tracking_sums
from mechfourier.fourier.transform import phases, transform
from mechfourier.models.backends import backend_of
from mechfourier.models.readout import require_linear_writers
from mechfourier.models.record import model_facts
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HeadLens(Spectra):
    """The lens's spectra by `layer` and `head`. With the output bias, a layer's heads sum to its attention."""

    title = "Fourier lens by attention head"
    keys = ("layer", "head")

    def summary(self) -> str:
        best = self.overview().head(6)
        named = ", ".join(f"period {row.period:.4g} by head {row.layer}.{row.head}" for row in best.itertuples())
        return f"Written most distinctly: {named}." if named else self._peak_sentence()

    def figure(self) -> Figure:
        shown = self.overview()["component"].head(6).tolist() or [
            self.table["component"][self.table["excess"].idxmax()]
        ]
        table = self.table[self.table["component"].isin(shown)].sort_values("period", kind="stable")
        table = table.assign(panel=table["period"].map("period {:.4g}".format))
        return charts.heatmaps(table, "head", "layer", "magnitude", facet="panel", columns=3, title=self.title)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PeriodNeurons(Result):
    """Every MLP neuron, those that help the answer most through one period first.

    `magnitude` is the mean amplitude that a neuron writes at that period, `logit` what this wave adds to the
    answer's logit, and `share` that over all neurons' total.

    Attributes:
        removal: Scores intact, without the top neurons, and without as many random ones from the same layers.
    """

    title = "Neurons that write a period"

    removal: pd.DataFrame

    def summary(self) -> str:
        top, (intact, without, control) = self.provenance["top"], self.removal["accuracy"]
        return (
            f"The top {top} of {len(self.table):,} neurons give {self.table['share'].head(top).sum():.0%} of "
            f"what period {self.provenance['period']:.4g} adds to the answer through the MLPs. Without them "
            f"accuracy goes from {intact:.1%} to {without:.1%}, and without random ones to {control:.1%}."
        )

    def overview(self) -> pd.DataFrame:
        return self.table.head(self.provenance["top"])

    def figure(self) -> Figure:
        table = self.overview().assign(name=lambda t: t["layer"].astype(str) + "." + t["neuron"].astype(str))
        labels = {"name": "layer.neuron", "logit": "added to the answer's logit"}
        return charts.chart(
            "bar",
            table,
            "name",
            "logit",
            labels=labels,
            title=f"Neurons that write period {self.provenance['period']:.4g}",
        )


def head_lens(model: Any, problems: Problems, *, layers: Indices | None = None, numbers: Numbers = None) -> HeadLens:
    """The Fourier lens for each attention head's own output."""
    backend = backend_of(model)
    space, chosen = NumberSpace(backend, numbers), one_token_answers(backend, problems, numbers)
    require_linear_writers(backend, "head")
    points, last, heads = backend.points(["head"], layers), backend.last_residual, model.cfg.n_heads
    readouts = [
        space.project(backend.projection(point).float())[:, : space.size].unflatten(0, (heads, -1)) for point in points
    ]

    def work(batch: PromptBatch) -> Tally:
        (reading, top), parts = chosen.read(batch, (*points, last)), []
        for point, matrix in zip(points, readouts, strict=True):
            z = (reading.states[point].flatten(1).to(matrix) / space.scale(reading.states[last]).to(matrix)).unflatten(
                1, (heads, -1)
            )
            coefficients = transform(einsum(z, matrix, "row head unit, head unit number -> row head number"))
            parts.append(sums_of(coefficients) | tracking_sums(coefficients, chosen.answers[batch.rows], space))
        sums = {
            name: torch.cat([p[name].cpu() for p in parts]) if value.ndim == 2 else value
            for name, value in parts[0].items()
        }
        return Tally(sums, rows={"top": top})

    total = over_prompts(backend, chosen.prompts, work, "Heads", origin=chosen.origin)
    labels = pd.DataFrame([(point.layer, head) for point in points for head in range(heads)], columns=["layer", "head"])
    return HeadLens(
        **readout_fields(labels, total.sums, space),
        provenance=provenance(**model_facts(backend), **space.facts(), examples=len(chosen.prompts)),
        notes=chosen.notes + competence_notes(backend, chosen.correct(total.rows["top"])),
    )


def period_neurons(
    model: Any,
    problems: Problems,
    period: float,
    *,
    top: int = 20,
    layers: Indices | None = None,
    numbers: Numbers = None,
    seed: int = 0,
) -> PeriodNeurons:
    """Rank the MLP neurons by what they add to the answer through one period, then zero the `top` ones to check."""
    check_count("top", top)
    backend = backend_of(model)
    space, chosen = NumberSpace(backend, numbers), one_token_answers(backend, problems, numbers)
    component, *more = space.choose(period)
    if more:
        raise InputError(f"period={period!r} lists several. Neurons are ranked for one period at a time.")
    require_linear_writers(backend, "neuron")
    points, last = backend.points(["neuron"], layers), backend.last_residual
    writes = torch.cat([backend.projection(point).cpu().double() @ space.rows[component - 1].T for point in points])
    wave_height = (1 if 2 * component == space.cycle else 2) ** 0.5 / space.cycle**0.5

    def work(batch: PromptBatch) -> Tally:
        states = batch.run(points=(*points, last), logits=False).states
        active = torch.cat([states[point].cpu() for point in points], dim=1).double() / space.scale(states[last]).cpu()
        turns = phases(chosen.answers[batch.rows].double() - space.start, space.cycle)[:, component - 1]
        return Tally(
            {"size": active.abs().sum(0), "aligned": torch.view_as_real(turns.conj().resolve_conj()).T @ active}
        )

    sums = over_prompts(backend, chosen.prompts, work, "Neurons", origin=chosen.origin).sums
    widths = {point.layer: len(backend.projection(point)) for point in points}
    table = pd.DataFrame(
        [(layer, n) for layer, width in widths.items() for n in range(width)], columns=["layer", "neuron"]
    )
    table["magnitude"] = (sums["size"] * writes.norm(dim=1)).numpy() / len(chosen.prompts)
    table["logit"] = (sums["aligned"].T * writes).sum(1).numpy() * wave_height / len(chosen.prompts)
    table = table.assign(share=table["logit"] / table["logit"].sum()).sort_values(
        "logit", ascending=False, ignore_index=True
    )

    best, rng = table.head(top).groupby("layer")["neuron"].agg(list).to_dict(), random.Random(seed)
    spare = {layer: sorted(set(range(widths[layer])) - set(neurons)) for layer, neurons in best.items()}
    others = {layer: rng.sample(spare[layer], min(len(neurons), len(spare[layer]))) for layer, neurons in best.items()}
    outcomes = run_conditions(
        backend, problems, [[], [_silence(best)], [_silence(others)]], "Removing neurons", numbers
    )
    removal = [{"removed": name, **outcomes.scores(index)} for index, name in enumerate(("none", "top", "random"))]
    facts = {"period": space.cycle / component, "top": top, "seed": seed}
    return PeriodNeurons(
        table=table,
        removal=pd.DataFrame(removal),
        provenance=provenance(**model_facts(backend), **space.facts(), examples=len(chosen.prompts), **facts),
        notes=chosen.notes + outcomes.notes(backend),
    )


def _silence(neurons: dict[Any, list[int]]) -> Edit:
    def zeroed(x: Tensor, point: Point) -> Tensor:
        return x.index_fill(-1, torch.tensor(neurons[point.layer], dtype=torch.long, device=x.device), 0)

    return Edit(tuple(Point("neuron", layer) for layer in neurons), zeroed, "last")
