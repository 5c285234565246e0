"""How far fitted planes and the lens's directions are the same."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES
from mechfourier.core.errors import InputError
from mechfourier.core.projection import span
from mechfourier.core.result import Result, provenance
from mechfourier.data.spelling import Numbers
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.hidden.planes.experiment import check_planes, output_waves
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.reading import p_values
from mechfourier.fourier.hidden.waves import centred, listing, with_frequencies
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.models.readout import readout
from mechfourier.models.record import model_facts, settled
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import wave_names


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LensAgreement(Result):
    """For each `period` and `layer`: the `overlap` of the fitted plane with the plane that the lens reads.

    `p_value` ranks the overlap among each draw's best layer and period, so it allows for picking those.

    Attributes:
        draws: The overlap with the lens's plane after each shuffle of the number tokens.
    """

    title = "Fitted planes and the lens"
    glossary: ClassVar = {
        "overlap": (
            "number",
            "The mean squared cosine between the plane that is written and the lens's. 1 is the same.",
        ),
        "control_overlap": ("number", "The mean overlap when the numbers are shuffled among their tokens."),
        "reader_overlap": ("number", "The same for the directions that read the plane."),
        "in_phase": (
            "number",
            "The cosine between the logits that the plane writes and a wave that crests at its number.",
        ),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best, names = self.overview(), wave_names(self.table)
        overlaps = listing(f"{r.overlap:.2f} for {names[r.period]} (layer {r.layer})" for r in best.itertuples())
        p_values = {names[row.period]: row.p_value for row in best.itertuples()}
        return f"The planes overlap the lens's by at most {overlaps}. {verdict(p_values, beats='shuffled numbers')}"

    def overview(self) -> pd.DataFrame:
        """Each period in the layer where it overlaps most."""
        return self.table.loc[self.table.groupby("period")["overlap"].idxmax()]

    def figure(self) -> Figure:
        return plots.agreement(self.table, title=f"The planes of {self.provenance['subject']}, beside the lens")


def lens_agreement(
    model: Any, planes: Planes, *, controls: int = DRAWS, numbers: Numbers = None, seed: int = 0
) -> LensAgreement:
    """Compare each fitted plane with the directions through which the unembedding reads the same period.

    Args:
        model: The model in which the planes were fitted.
        planes: Planes at the site "resid", "attn" or "mlp".
        controls: How many times the numbers are shuffled among their tokens.
        numbers: The number space of the lens.
        seed: Fixes the shuffles.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    check_planes(planes)
    if planes.site not in STREAM_SITES or planes.writers.shape[-1] != backend.d_model:
        raise InputError(f"The lens reads the residual stream of {backend.name}, and these planes do not lie in it.")
    ids, basis = output_waves(planes, settled(backend, planes.circle if numbers is None else numbers))
    directions = centred(readout(backend, ids).directions)
    shuffles = draws.each("numbers", lambda generator: torch.randperm(len(ids), generator=generator))
    rows, drawn, scores = [], [], []
    for period in planes.periods:
        waves = basis[:, planes._waves.columns([period])]
        if waves.abs().max() < 1e-6:  # The digit that is asked for does not show this period.
            continue
        lens = span(waves.T @ directions)
        others = [span(waves[order].T @ directions) for order in shuffles]
        written = {layer: span(planes.writer(layer, periods=period)) for layer in planes.layers}
        null = pd.DataFrame({layer: [_overlap(own, other) for other in others] for layer, own in written.items()})
        for layer, own in written.items():
            logits, overlap = directions @ planes.writer(layer, periods=period).T, _overlap(own, lens)
            row = {"period": period, "layer": layer, "overlap": overlap, "control_overlap": null[layer].mean()}
            scores.append([overlap, *null[layer]])
            row["reader_overlap"] = _overlap(span(planes.reader(layer, periods=period).T), lens)
            rows.append(row | {"in_phase": float(torch.cosine_similarity(logits.flatten(), waves.flatten(), dim=0))})
            drawn += [(period, layer, number, value) for number, value in enumerate(null[layer])]
    if not rows:
        raise InputError("None of the planes' periods shows in the digit that they were fitted for.")
    return LensAgreement(
        table=with_frequencies(
            pd.DataFrame(rows).assign(p_value=p_values(torch.tensor(scores).double().T)), planes.circle
        ),
        draws=pd.DataFrame(drawn, columns=["period", "layer", "draw", "overlap"]),
        provenance=provenance(**model_facts(backend), subject=planes._subject, controls=controls, seed=seed),
    )


def _overlap(first: Float[Tensor, "width rank"], second: Float[Tensor, "width other"]) -> float:
    """The mean squared cosine of the principal angles between two orthonormal bases."""
    return float((first.T @ second).square().sum()) / max(min(first.shape[1], second.shape[1]), 1)
