"""Which modules and neurons write into fitted planes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Edit, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.scoring import INTACT, notes_on
from mechfourier.engine.tally import Tally
from mechfourier.evaluation.evidence import Trial, weigh
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.hidden.planes.experiment import held_out_set, matching_set
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import listing, with_frequencies
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.readout import readout, require_linear_writers
from mechfourier.plots import charts
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import wave_names

_TOP = "top neurons"
_MOST_NEURONS = 10_000
_SITE_NAMES = {"embed": "the embedding", "attn": "attention", "mlp": "the MLP"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PlaneWriters(Result):
    """For each `site`, `layer` and `period`: the `share` of that plane's variance which the module writes.

    A period's shares sum to 1, and one below 0 writes against the rest. They count direct writes only: a module that
    hands others what they need gets none.

    Attributes:
        neurons: The neurons that write most, each with its main `period` and its `share` of that.
        removal: The scores intact, and with those neurons held at their means, beside as many random ones.
        draws: Every draw of random neurons.
    """

    title = "What writes the planes"
    glossary: ClassVar = {
        "site": ("label", "What writes: the embedding, or a layer's attention or MLP."),
        "share": ("share", "The part of the plane's variance over the problems that this module writes."),
    }

    neurons: pd.DataFrame = field(default_factory=pd.DataFrame)
    removal: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        facts, names, largest = self.provenance, wave_names(self.table), []
        for row in self.overview().drop_duplicates("period").itertuples():
            place = "" if row.site == "embed" else f" in layer {row.layer}"
            largest.append(f"{names[row.period]} by {_SITE_NAMES[row.site]}{place} ({row.share:.0%})")
        sentences = [
            f"In layer {facts['layer']}, the planes of {facts['subject']} are written most: {listing(largest)}."
        ]
        if len(self.removal):
            intact, without = self.removal.iloc[0], self.removal.iloc[1]
            sentences.append(
                f"The top {len(self.neurons)} neurons write {facts['neuron_share']:.0%} of the mean plane. Held at "
                f"their means, they take accuracy from {intact.accuracy:.0%} to {without.accuracy:.0%}."
            )
            sentences.append(verdict({"their damage": without.p_value}, beats="random neurons of the same layers"))
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """Each period's three largest writers."""
        ordered = self.table.sort_values(["period", "share"], ascending=[True, False])
        return ordered.groupby("period").head(3).filter(["frequency", "period", "site", "layer", "share"])

    def figure(self) -> Figure:
        return plots.writers(self.table, title=f"What writes the planes of {self.provenance['subject']}")

    def figures(self) -> list[Figure]:
        if self.neurons.empty:
            return [self.figure()]
        table = self.neurons.head(40)
        table = table.assign(
            name=table["layer"].astype(str) + "." + table["neuron"].astype(str),
            period=table["period"].map(wave_names(self.table)),
        )
        labels = {"name": "layer.neuron", "share": "share of its main plane"}
        options: dict[str, Any] = {"barmode": "relative", "category_orders": {"name": table["name"].tolist()}}
        title = "The neurons that write most"
        bars = charts.chart(
            "bar", table, "name", "share", color="period", labels=labels, percent=True, title=title, **options
        )
        return [self.figure(), bars]


def plane_writers(
    model: Any,
    planes: Planes,
    validation: Problems,
    test: Problems,
    *,
    layer: int | None = None,
    top: int = 20,
    controls: int = DRAWS,
    numbers: Numbers = None,
    seed: int = 0,
) -> PlaneWriters:
    """Split one layer's planes among the modules and neurons before them, and test the top neurons by removal.

    Args:
        model: The model in which the planes were fitted.
        planes: Planes of the residual stream, from `fit_planes`.
        validation: Problems on which the neurons are chosen.
        test: Other problems, on which every share and score is measured.
        layer: The layer whose planes are split. By default, `planes.best_layer`.
        top: How many neurons to choose. With 0, only whole modules are read.
        controls: How many draws of random neurons the chosen ones are ranked among.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the controls.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    check_count("top", top, 0, _MOST_NEURONS)
    choosing, dataset = matching_set(backend, planes, validation, numbers), held_out_set(backend, planes, test, numbers)
    if planes.site != "resid":
        raise InputError(f"Only the residual stream is a sum of writes, and these planes are at {planes.site!r}.")
    layer = planes.best_layer if layer is None else layer
    reader, notes = planes.reader(layer), []
    readout(backend, [0])  # It refuses a model whose modules do not sum to its residual.
    modules = backend.points(("embed", *backend.writers()), range(layer + 1))
    neurons: tuple[Point, ...] = ()
    if top:
        try:
            require_linear_writers(backend, "neuron")
            neurons = backend.points(["neuron"], range(layer + 1))
        except InputError as error:
            notes.append(f"No neurons are named. {error}")

    shares, _ = _shares(dataset, planes, layer, reader, (*modules, *neurons))
    rows = [
        {"site": point.site, "layer": backend.depth(point), "period": period, "share": float(share)}
        for point in modules
        for period, share in zip(planes.periods, shares[point].sum(0), strict=True)
    ]
    facts = {"of": planes.of, "subject": planes._subject, "layer": layer, "controls": controls, "seed": seed}
    if not neurons:
        made = provenance(**dataset.facts(), **facts)
        return PlaneWriters(
            table=with_frequencies(pd.DataFrame(rows), planes.circle), provenance=made, notes=dataset.notes + notes
        )

    merits, means = _shares(choosing, planes, layer, reader, neurons)
    every = [(point, unit) for point in neurons for unit in range(len(merits[point]))]
    order = torch.cat([merits[point].nanmean(1) for point in neurons]).argsort(descending=True)[:top]
    chosen = [every[place] for place in order]
    named = []
    for point, unit in chosen:
        main = int(merits[point][unit].nan_to_num().argmax())
        named.append((point.layer, unit, planes.periods[main], float(shares[point][unit, main])))
    evidence = weigh(dataset, {_TOP: _silencing(backend, planes, chosen, means, draws)}, "Removing neurons")
    removal = [
        {"removed": label, **evidence.row(name), **evidence.control_columns(name, "units")}
        | {"p_value": evidence.p_value(name)}
        for label, name in (("none", INTACT), (_TOP, _TOP))
    ]
    together = float(torch.stack([shares[point][unit] for point, unit in chosen]).sum(0).nanmean())
    return PlaneWriters(
        table=with_frequencies(pd.DataFrame(rows), planes.circle),
        neurons=pd.DataFrame(named, columns=["layer", "neuron", "period", "share"]),
        removal=pd.DataFrame(removal),
        draws=evidence.draws_table(),
        provenance=provenance(**dataset.facts(), **facts, neuron_share=together),
        notes=notes_on(dataset, evidence.intact) + evidence.notes(),
    )


def _shares(
    dataset: ProblemSet, planes: Planes, layer: int, reader: Float[Tensor, "width wave"], points: Sequence[Point]
) -> tuple[dict[Point, Float[Tensor, "unit period"]], dict[Point, Tensor]]:
    """For each point, the share of every plane's variance that each of its units writes, and the units' means."""
    residual = Point("resid", layer)

    def work(batch: PromptBatch) -> Tally:
        states = batch.run(points=(*points, residual), logits=False).states
        read = states[residual].cpu().double() @ reader
        sums: dict[Any, Tensor] = {"read": read.sum(0), "squares": read.square().sum(0)}
        for point in points:
            x = states[point].cpu().double()
            sums[point, "sum"], sums[point, "cross"] = x.sum(0), x.T @ read
        return Tally(sums)

    sums, waves = dataset.total(work, "Writers", positions=planes.position).sums, planes._waves
    mean_read, shares = sums["read"] / len(dataset), {}
    variance = waves.by_period(sums["squares"] - sums["read"] * mean_read)
    if not (variance > 1e-9).any():
        raise InputError(f"In layer {layer} the planes hold the same for all these problems, so nothing writes them.")
    for point in points:
        writes = reader
        if point.site == "neuron":
            writes = dataset.backend.projection(point).cpu().double() @ reader
        covariation = sums[point, "cross"] - torch.outer(sums[point, "sum"], mean_read)
        shares[point] = waves.by_period(covariation * writes) / variance.where(variance > 1e-9, torch.nan)
    return shares, {point: sums[point, "sum"] / len(dataset) for point in points}


def _silencing(
    backend: Backend, planes: Planes, chosen: list[tuple[Point, int]], means: Mapping[Point, Tensor], draws: Draws
) -> Trial:
    """Holding the chosen neurons at their means, and as many random ones in each of their layers."""
    real: dict[Point, list[int]] = {}
    for point, unit in chosen:
        real.setdefault(point, []).append(unit)

    def held(groups: Sequence[Sequence[int]]) -> list[Edit]:
        units = {point: torch.tensor(own) for point, own in zip(real, groups, strict=True)}

        def at_mean(x: Tensor, point: Point) -> Tensor:
            values = means[point][units[point]].to(x).expand(len(x), -1)
            return x.index_copy(-1, units[point].to(x.device), values)

        return [Edit(tuple(units), at_mean, planes.position, "neurons at their means")]

    pools = [(range(backend.units(point)), len(own), own) for point, own in real.items()]
    others = [held(groups) for groups in draws.subsets_of_each("neurons", pools)]
    return Trial(held(list(real.values())), {"units": others} if others else {})
