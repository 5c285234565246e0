"""The lens's transform for any vectors at all."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Complex
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.spectra import Spectra, power_sentence, readout_fields, sums_of
from mechfourier.fourier.transform import transform
from mechfourier.plots.spectra import spectrum_lines
from mechfourier.study import Numbers, Study


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Spectrum(Spectra):
    """The mean spectrum of some vectors.

    Attributes:
        coefficients: Each vector's own complex coefficients, as `cos - i·sin`.
    """

    title = "Spectrum"
    keys = ()

    coefficients: Complex[Tensor, "*batch component"]

    @property
    def magnitude(self) -> Tensor:
        """Each vector's amplitudes, `[..., component]`."""
        return self.coefficients.abs()

    def summary(self) -> str:
        opening = f"This is the mean spectrum of {self.coefficients[..., 0].numel():,} vectors."
        if self.by_frequency:
            opening += f" {power_sentence(self.table, 'their')}"
        return f"{opening} {self._peak_sentence()}"

    def figure(self) -> Figure:
        return spectrum_lines(self.table, self.peaks(), title=self.title)


def spectrum(
    model: Any,
    vectors: Tensor,
    *,
    convention: str = "exact",
    numbers: Numbers = None,
    final_residual: Tensor | None = None,
    is_residual: bool = False,
) -> Spectrum:
    """Any `[..., d_model]` tensor through the model's readout, in Fourier space.

    By default the vectors are directions, and nothing is divided by a norm's scale.

    Args:
        model: A TransformerLens decoder.
        vectors: Cached activations, SAE directions, or anything else of the model's width.
        convention: "exact" reads through the model's own final norm, on an orthonormal basis. "paper" uses the raw
            unembedding and the basis of Zhou et al.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
        final_residual: Divide by this residual's scale, as the lens does for a module's output.
        is_residual: Send each vector through the whole final norm, as the lens does for a residual.
    """
    study, x = Study(model, numbers=numbers), torch.as_tensor(vectors).detach()
    width = study.parts.d_model
    if x.ndim == 0 or x.shape[-1] != width or not x.numel():
        raise InputError(f"The vectors have shape {list(x.shape)}, but need [..., {width}] for this model.")
    if is_residual and final_residual is not None:
        raise InputError("A residual has its own scale. Give is_residual=True or final_residual=, not both.")
    space, x = NumberSpace(study, convention, edited=True), x.to(torch.promote_types(x.dtype, torch.float32))
    if final_residual is not None:
        shape = list(final_residual.shape)
        broadcasts = all(own in (1, other) for own, other in zip(shape[::-1], x.shape[::-1], strict=False))
        if len(shape) > x.ndim or shape[-1:] != [width] or not broadcasts:
            raise InputError(f"final_residual= has shape {shape}, which does not fit the vectors' {list(x.shape)}.")
        x = x / space.scale(final_residual.detach().to(x))
    logits = space.residual_logits(x) if is_residual else space.project(x)
    coefficients = transform(logits[..., : space.size], convention).cpu()
    sums = sums_of(coefficients.reshape(-1, 1, len(space.periods)).to(torch.complex128))
    scaled = x / space.scale(x) if is_residual else x
    sums["length"] = scaled.cpu().double().square().sum().view(1, 1)
    return Spectrum(
        **readout_fields(pd.DataFrame(index=[0]), sums, space),
        coefficients=coefficients,
        provenance=study.provenance(**space.facts(), shape=list(x.shape)),
        notes=space.notes,
    )
