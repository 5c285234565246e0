"""High-norm patches: the few tokens of an image that a vision transformer uses as registers (Darcet et al. 2024)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, UInt8
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.errors import InputError, check_at_least
from mechfourier.core.result import Result
from mechfourier.core.tables import table_of
from mechfourier.plots import charts
from mechfourier.plots import massive as plots
from mechfourier.study import Batch, Study, Tally

_PICTURES = 6


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HighNormPatches(Result):
    """One row for each high-norm patch after `layer`: its `example`, `row`, `column`, `norm`, and `ratio`.

    `ratio` is the norm over that of the image's median patch. The table is empty if no patch stands out.

    Attributes:
        layer: The layer that the table and the pictures show.
        layers: For each layer, the `share` of patches that are high, the share of `images` that have one, and the
            largest `ratio`.
        examples: Which images the pictures show.
        pictures: Those images as the model sees them, cropped and resized.
        ratios: The ratio of each of their patches.
    """

    title = "High-norm patches"
    glossary: ClassVar = {
        "share": ("share", "The share of patches whose norm is high."),
        "images": ("share", "The share of images that have such a patch."),
        "ratio": ("ratio", "The largest norm of a patch, over that of the median patch in the same image."),
    }

    layer: int
    layers: pd.DataFrame
    examples: list[int]
    pictures: UInt8[Tensor, "image height width 3"]
    ratios: Float[Tensor, "image row column"]

    def summary(self) -> str:
        own, rule = self.layers.iloc[self.layer], f"{self.provenance['ratio']:g} times the median patch's norm"
        if self.table.empty:
            return f"No patch is above {rule}. The most is {own['ratio']:.1f} times, after layer {self.layer}."
        return (
            f"After layer {self.layer}, {own['share']:.1%} of patches, in {own['images']:.0%} of the images, are above "
            f"{rule}. The most is {own['ratio']:.1f} times."
        )

    def overview(self) -> pd.DataFrame:
        """The layers."""
        return self.layers

    def figure(self) -> Figure:
        title = f"Patch norms after layer {self.layer} of {self.provenance['model']}"
        return plots.patches_on_images(
            self.pictures.numpy(), self.ratios.numpy(), self.examples, self.provenance["ratio"], title=title
        )

    def figures(self) -> list[Figure]:
        labels, title = {"ratio": "largest patch norm over the median"}, "The highest patch, by layer"
        return [self.figure(), charts.chart("line", self.layers, "layer", "ratio", labels=labels, title=title)]


def high_norm_patches(
    model: Any, images: Any, *, ratio: float = 3.0, layer: int | None = None, sample: int | None = 32, seed: int = 0
) -> HighNormPatches:
    """Find the patches whose residual's norm stands far above the rest, and draw them on the images.

    Args:
        model: A vision transformer.
        images: A folder as a `Path`, PIL images, or what `read_images` returns.
        ratio: A patch is high if its norm is above this many times that of the image's median patch.
        layer: The layer to list and draw. By default, the one where a patch stands out the most.
        sample: Use this many images, drawn at random. None uses all.
        seed: Fixes the sample.
    """
    study = Study(model, images, sample=sample, seed=seed).unscored()
    if (parts := study.parts).modality != "image":
        raise InputError(f"Patches belong to a model of images, but {parts.name} takes {parts.modality}.")
    check_at_least("ratio", ratio, 1)
    if layer is not None:
        (layer,) = parts.layers([layer])
    grid = [side // parts.config.patch_size for side in study.take([0]).pixel_values.shape[2:]]

    def patch_norms(batch: Batch) -> Tally:
        norms = batch.stacked().norm(dim=-1).unflatten(0, (len(batch.rows), -1)).transpose(1, 2)
        return Tally(rows={"norms": norms[..., -grid[0] * grid[1] :].unflatten(-1, grid)})  # The class token is first.

    norms = study.total(patch_norms, positions="all", label="Patch norms").rows["norms"]
    ratios = norms / norms.flatten(2).median(2).values[..., None, None]
    high, largest, examples = ratios > ratio, ratios.amax((2, 3)), torch.tensor(study.examples)
    layer = int(largest.amax(0).argmax()) if layer is None else layer
    image, row, column = high[:, layer].nonzero().T
    place, shown = (image, layer, row, column), largest[:, layer].argsort(descending=True)[:_PICTURES]
    return HighNormPatches(
        table=table_of(example=examples[image], row=row, column=column, norm=norms[place], ratio=ratios[place]),
        layer=layer,
        layers=table_of(
            layer=torch.arange(parts.n_layers),
            share=high.double().mean((0, 2, 3)),
            images=(largest > ratio).double().mean(0),
            ratio=largest.amax(0),
        ),
        examples=examples[shown].tolist(),
        pictures=_pictures(study.take(shown).pixel_values, model.processor),
        ratios=ratios[shown, layer],
        provenance=study.provenance(ratio=ratio),
    )


def _pictures(given: Float[Tensor, "image 3 height width"], processor: Any) -> UInt8[Tensor, "image height width 3"]:
    """The model's input with its normalisation undone, so that patches lie where they are drawn."""
    pixels = given.permute(0, 2, 3, 1)
    if processor.do_normalize:
        pixels = pixels * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    if processor.do_rescale:
        pixels = pixels / processor.rescale_factor
    return pixels.round().clamp(0, 255).to(torch.uint8)
