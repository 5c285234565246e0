"""High-norm patches: the few tokens of an image that a vision transformer uses as registers (Darcet et al. 2024)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, UInt8
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.engine.massive import check_at_least, streams
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import backend_of
from mechfourier.plots import charts
from mechfourier.plots import massive as plots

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
            return f"High-norm patches: none above {rule}. After layer {self.layer} the most is {own['ratio']:.1f}."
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
    backend = backend_of(model)
    if backend.modality != "image":
        raise InputError(f"Patches belong to a model of images, but {backend.name} takes {backend.modality}.")
    check_at_least("ratio", ratio, 1)
    if layer is not None:
        (layer,) = backend.layers([layer])
    samples = Samples(backend, images, sample=sample, seed=seed, scored=False)

    def work(batch: SampleBatch) -> Tally:
        grid = [side // backend.config.patch_size for side in batch.inputs.main.shape[2:]]
        patches = torch.stack(streams(batch))[:, :, -grid[0] * grid[1] :]  # The class token comes before them.
        return Tally(rows={"norms": patches.norm(dim=-1).unflatten(-1, grid)})

    norms = samples.total(work, "Patch norms").rows["norms"]
    ratios = norms / norms.flatten(2).median(2).values[..., None, None]
    high, largest = ratios > ratio, ratios.amax((2, 3))
    layer = int(largest.amax(0).argmax()) if layer is None else layer
    rows, lines, columns = high[:, layer].nonzero().T
    patches = {
        "example": torch.tensor(samples.origin)[rows],
        "row": lines,
        "column": columns,
        "norm": norms[rows, layer, lines, columns],
        "ratio": ratios[rows, layer, lines, columns],
    }
    by_layer = {
        "layer": torch.arange(backend.n_layers),
        "share": high.double().mean((0, 2, 3)),
        "images": (largest > ratio).double().mean(0),
        "ratio": largest.amax(0),
    }
    shown = largest[:, layer].argsort(descending=True)[:_PICTURES].tolist()
    examples = [samples.origin[row] for row in shown]
    return HighNormPatches(
        table=pd.DataFrame({name: values.numpy() for name, values in patches.items()}),
        layer=layer,
        layers=pd.DataFrame({name: values.numpy() for name, values in by_layer.items()}),
        examples=examples,
        pictures=_as_seen(samples, examples),
        ratios=ratios[shown, layer],
        provenance=provenance(**samples.facts(), ratio=ratio),
    )


def _as_seen(samples: Samples, examples: list[int]) -> UInt8[Tensor, "image height width 3"]:
    """The model's input with its normalisation undone, so that patches lie where they are drawn."""
    pixels, processor = samples.media(examples).permute(0, 2, 3, 1), samples.processor
    if processor.do_normalize:
        pixels = pixels * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    if processor.do_rescale:
        pixels = pixels / processor.rescale_factor
    return pixels.round().clamp(0, 255).to(torch.uint8)
