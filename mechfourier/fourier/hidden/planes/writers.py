"""Which modules and neurons write into fitted planes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.core.verdicts import check_controls, listed
from mechfourier.data import Problems
from mechfourier.fourier.hidden.planes.experiment import check_planes, fresh_study
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.waves import with_frequencies
from mechfourier.fourier.top_neurons import silence_top, silencing_sentences
from mechfourier.plots import charts
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import wave_names
from mechfourier.study import Batch, Numbers, Study

_MOST_NEURONS = 10_000
_SITE_NAMES = {"embed": "the embedding", "attn": "attention", "mlp": "the MLP"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PlaneWriters(Result):
    """For each `site`, `layer` and `period`: the `share` of that plane's variance which the module writes.

    A period's shares sum to 1, and one below 0 writes against the rest. They count direct writes only: a module that
    hands others what they need gets none.

    Attributes:
        neurons: The neurons that write most, each with its main `period` and its `share` of that.
        removal: The table of a `Sweep` that holds those neurons at their means, against as many random ones.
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
        for (site, layer), own in self.overview().drop_duplicates("period").groupby(["site", "layer"]):
            place, waves = "" if site == "embed" else f" in layer {layer}", listed(own["period"].map(names))
            largest.append(f"{_SITE_NAMES[str(site)]}{place} (up to {own['share'].max():.0%} of {waves})")
        sentences = [f"In layer {facts['layer']}, the planes of {facts['subject']} come most from {listed(largest)}."]
        if len(self.removal):
            share = facts["neuron_share"]
            sentences.append(f"The top {len(self.neurons)} neurons write {share:.0%} of the mean plane.")
            sentences.append(silencing_sentences(self.removal))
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
        table = self.neurons.assign(period=self.neurons["period"].map(wave_names(self.table))).head(40)
        label, title = "share of its main plane", "The neurons that write most"
        return [self.figure(), charts.neuron_bars(table, "share", label, color="period", percent=True, title=title)]


def plane_writers(
    model: Any,
    planes: Planes,
    validation: Problems,
    test: Problems,
    *,
    layer: int | None = None,
    top: int = 20,
    controls: int | None = None,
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
        controls: How many draws of random neurons the chosen ones are ranked among. By default they come in rounds.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the controls.
    """
    check_planes(planes, validation)
    check_controls(controls)
    check_count("top", top, 0, _MOST_NEURONS)
    study, notes = fresh_study(model, planes, test, numbers, seed)
    (choosing, testing), parts = study.split(validation), study.parts
    if planes.site != "resid":
        raise InputError(f"Only the residual stream is a sum of writes, and these planes are at {planes.site!r}.")
    layer = planes.best_layer if layer is None else layer
    reader = planes.reader(layer)
    study.readout([0])  # It refuses a model whose modules do not sum to its residual.
    modules, neurons = parts.points(("embed", *parts.writers()), range(layer + 1)), tuple[Point, ...]()
    if top:
        try:
            study.require_sum("neuron")
            neurons = parts.points(["neuron"], range(layer + 1))
        except InputError as error:
            notes.append(f"No neurons are named. {error}")

    shares = _shares(testing, planes, layer, reader, (*modules, *neurons))
    table = pd.DataFrame(
        {"site": point.site, "layer": parts.depth(point), "period": period, "share": float(share)}
        for point in modules
        for period, share in zip(planes.periods, shares[point].sum(0), strict=True)
    )
    made = testing.provenance(of=planes.of, subject=planes._subject, layer=layer, controls=controls)
    found = PlaneWriters(table=with_frequencies(table, planes.circle), provenance=made, notes=notes + testing.notes)
    if not neurons:
        return found

    merits = _shares(choosing, planes, layer, reader, neurons)
    by_neuron = {point: own.nanmean(1) for point, own in merits.items()}
    chosen, evidence = silence_top(choosing, testing, by_neuron, top, positions=planes.position, controls=controls)
    named = []
    for point, unit in chosen:
        main = int(merits[point][unit].nan_to_num().argmax())
        named.append((point.layer, unit, planes.periods[main], float(shares[point][unit, main])))
    together = float(torch.stack([shares[point][unit] for point, unit in chosen]).sum(0).nanmean())
    return replace(
        found,
        neurons=pd.DataFrame(named, columns=["layer", "neuron", "period", "share"]),
        removal=evidence.table(),
        draws=evidence.draws(),
        provenance=made | {"neuron_share": together},
        notes=notes + evidence.notes,
    )


def _shares(
    study: Study, planes: Planes, layer: int, reader: Float[Tensor, "width wave"], points: Sequence[Point]
) -> dict[Point, Float[Tensor, "unit period"]]:
    """For each point, the share of every plane's variance that each of its units writes."""

    def products(batch: Batch) -> dict[Any, Tensor]:
        read = batch["resid", layer].cpu().double() @ reader
        with_ones = torch.cat([read, torch.ones_like(read[:, :1])], dim=1)
        return {point: batch[point].cpu().double().T @ with_ones for point in points} | {"read": read.T @ with_ones}

    sums = study.total(products, sites=[*points, Point("resid", layer)], positions=planes.position, label="Writers")
    mean_read = sums["read"][:, -1] / len(study)
    covariations = {name: own[:, :-1] - torch.outer(own[:, -1], mean_read) for name, own in sums.items()}
    variance, shares = planes._waves.by_period(covariations["read"].diagonal()), {}
    if not (variance > 1e-9).any():
        raise InputError(f"In layer {layer} the planes hold the same for all these problems, so nothing writes them.")
    variance = variance.where(variance > 1e-9, torch.nan)
    for point in points:
        writes = study.parts.projection(point).cpu().double() @ reader if point.site == "neuron" else reader
        shares[point] = (
            planes._waves.by_period(covariations[point] * writes) * study.parts.carried(point, layer) / variance
        )
    return shares
