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
from mechfourier.core.result import Result
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import listed
from mechfourier.fourier.hidden.planes.experiment import check_planes, output_waves
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.reading import is_undecided, p_values, scramble_count
from mechfourier.fourier.hidden.waves import centred, with_frequencies
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import wave_names
from mechfourier.study import Numbers, Study


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LensAgreement(Result):
    """For each `period` and `layer`: the `overlap` of the fitted plane with the plane that the lens reads.

    `p_value` ranks the overlap among each draw's best layer and period, so it allows for picking those.

    Attributes:
        draws: The overlap with the lens's plane after each shuffle of the number tokens.
    """

    title = "Fitted planes and the lens"
    glossary: ClassVar = {
        "overlap": ("number", "The mean squared cosine between the written plane and the lens's. 1 is the same."),
        "control_overlap": ("number", "The mean overlap when the numbers are shuffled among their tokens."),
        "reader_overlap": ("number", "The same for the directions that read the plane."),
        "in_phase": ("number", "The cosine between the plane's logits and a wave that crests at its number."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best, names = self.overview(), wave_names(self.table)
        overlaps = listed(f"{r.overlap:.2f} for {names[r.period]} (layer {r.layer})" for r in best.itertuples())
        sentence = f"The planes overlap the lens's by at most {overlaps}."
        if is_undecided(best["p_value"], self.provenance).any():
            return f"{sentence} The numbers were shuffled too few times to decide whether that is more than chance."
        if failed := listed(names[period] for period in best["period"][best["p_value"] > LEVEL]):
            return f"{sentence} Numbers that are shuffled among their tokens give as much for {failed}."
        return sentence + " Each is more than shuffled numbers give." * bool(best["p_value"].notna().all())

    def overview(self) -> pd.DataFrame:
        """Each period in the layer where it overlaps most."""
        return self.table.loc[self.table.groupby("period")["overlap"].idxmax()]

    def figure(self) -> Figure:
        return plots.agreement(self.table, title=f"The planes of {self.provenance['subject']}, beside the lens")


def lens_agreement(
    model: Any, planes: Planes, *, controls: int | None = None, numbers: Numbers = None, seed: int = 0
) -> LensAgreement:
    """Compare each fitted plane with the directions through which the unembedding reads the same period.

    Args:
        model: The model in which the planes were fitted.
        planes: Planes at the site "resid", "attn" or "mlp".
        controls: How many times the numbers are shuffled among their tokens. By default, 19.
        numbers: The number space of the lens.
        seed: Fixes the shuffles.
    """
    check_planes(planes)
    study = Study(model, numbers=planes.circle if numbers is None else numbers, seed=seed)
    controls = scramble_count(controls)
    if planes.site not in STREAM_SITES or planes.writers.shape[-1] != study.parts.d_model:
        raise InputError(
            f"The lens reads the residual stream of {study.parts.name}, and these planes do not lie in it."
        )
    ids, basis = output_waves(planes, study.numbers)
    directions = centred(study.readout(ids).directions)
    shuffles = study.draws(controls).each("numbers", lambda generator: torch.randperm(len(ids), generator=generator))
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
        provenance=study.provenance(subject=planes._subject, controls=controls, seed=seed),
    )


def _overlap(first: Float[Tensor, "width rank"], second: Float[Tensor, "width other"]) -> float:
    """The mean squared cosine of the principal angles between two orthonormal bases."""
    return float((first.T @ second).square().sum()) / max(min(first.shape[1], second.shape[1]), 1)
