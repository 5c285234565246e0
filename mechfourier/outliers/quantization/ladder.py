"""One model's ladder of formats, and the search for a recipe on the data that chooses."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.interventions import Format, quantized, remembering, screen
from mechfourier.outliers.quantization.measures import Judge
from mechfourier.outliers.quantization.recipes import Menu, Recipe
from mechfourier.study import Study

FULL, _FULL_BITS = "full precision", 16
_MARGIN = 0.6  # A recipe must be within the budget on other data, and with its whole interval.


@dataclass(frozen=True)
class Ladder:
    """The formats that a model's layers may take.

    Attributes:
        formats: Each by its name, from the smallest. Full precision is None.
        layers: The linear layers to round, by name.
        tool: The one that makes these formats, if any does.
        options: Further arguments of `mf.quantized`.
        ranges: Those of the layers' inputs, once they are measured.
    """

    formats: dict[str, Format | None]
    layers: dict[str, Any]
    menu: Menu
    tool: str | None
    options: dict[str, Any]
    ranges: Any = None

    @classmethod
    def of(
        cls, study: Study, given: list[Any], mean_bits: float | None, keep: Any, tied: bool | None, **options: Any
    ) -> "Ladder":
        """Full precision joins a lone format, so that layers can be spared."""
        rounded = {own.name: own for own in remembering([own for own in given if own is not None], study.parts)}
        if (some := next(iter(rounded.values()), None)) is None:
            raise InputError("formats= names no format. Give some, such as ['Q4_0', 'Q8_0'].")
        first: Any = quantized(format=some, keep=keep, calibration=study, **options)
        if not (layers := {own.name: own for own in first.linear_layers(study.model)}):
            raise InputError("keep= names every linear layer, so nothing is left to round.")
        formats = rounded | {FULL: None} if None in given or len(rounded) == 1 else rounded
        bits = pd.DataFrame({name: [_bits(own, layer) for layer in layers.values()] for name, own in formats.items()})
        bits = bits.set_axis(list(layers))[bits.sum().sort_values(kind="stable").index]
        tool = next((tool for tool in some.tools if all(tool in own.tools for own in rounded.values())), None)
        tied = tool == "compressed-tensors" if tied is None else tied
        rows = [(own.layer, math.prod(own.shape), own.fused if tied else own.name) for own in layers.values()]
        menu = Menu(pd.DataFrame(rows, list(layers), ["layer", "weights", "group"]), bits)
        if mean_bits is not None and mean_bits < (least := bits.sum().min() / menu.layers["weights"].sum()):
            raise InputError(f"mean_bits={mean_bits} is too few: {bits.columns[0]} takes {least:.4g}, with its scales.")
        return cls({name: formats[name] for name in bits}, layers, menu, tool, options)

    @property
    def smallest(self) -> str:
        return next(iter(self.formats))

    @property
    def plain(self) -> Recipe:
        return self.uniform()[self.smallest]

    @property
    def is_static(self) -> bool:
        return self.options["inputs"] == "tensor"

    @property
    def rounds_inputs(self) -> bool:
        is_asked = any(own and own.inputs for own in self.formats.values()) or self.options["input_bits"]
        return bool(is_asked and self.options["inputs"])

    def uniform(self) -> dict[str, Recipe]:
        """Each format throughout, but for full precision."""
        return {name: dict.fromkeys(self.layers, name) for name in self.formats if name != FULL}

    def rounding(self, recipe: Recipe | None = None, **changes: Any) -> Any:
        """A recipe as an intervention. By default, the smallest format throughout."""
        formats = {name: self.formats[own] for name, own in (recipe or self.plain).items()}
        return quantized(format=formats, calibration=self.ranges, **self.options | changes)

    def scores(self, study: Study) -> pd.DataFrame:
        """Each layer's score by the screen, in each format."""
        roundings = {name: self.rounding(recipe) for name, recipe in self.uniform().items()}
        return screen(study, roundings).reindex(columns=list(self.formats), fill_value=0.0)

    def maxima(self, name: str) -> Tensor:
        """The largest magnitude in each channel of a layer's input."""
        return self.ranges.maxima[self.layers[name].input_names[0]]

    def ranked(self, judge: Judge, study: Study, scores: pd.DataFrame, candidates: int | None) -> pd.DataFrame:
        """A row for each layer. The screen's top `candidates` also get their damage alone in the smallest format."""
        own = scores[self.smallest]
        table = self.menu.layers.drop(columns="group").assign(screen=own / (own.sum() or 1.0))
        table["unevenness"] = [float(self.maxima(name).max() / self.maxima(name).median()) for name in self.layers]
        top = own.sort_values(ascending=False, kind="stable").index[:candidates]
        conditions = {name: self.rounding({name: self.smallest}) for name in top} | {"all": self.rounding()}
        alone = judge.weigh(study, conditions, controls=0, label="Single layers").table().set_index("condition")
        alone["share"] = alone["damage"] / (alone["damage"]["all"] or math.nan)
        return table.join(alone[["damage", "damage_low", "damage_high", "share"]]).reset_index(names="module")

    def smallest_within(self, budget: float, judge: Judge, study: Study, recipes: list[Recipe]) -> Recipe:
        """The first of ever larger recipes that is well within the budget, or else the last. It is found by halving."""

        def is_within(recipe: Recipe) -> bool:
            evidence = judge.weigh(study, {"recipe": self.rounding(recipe)}, controls=0, label="Choosing a recipe")
            return evidence.scores["recipe"].mean_loss <= _MARGIN * budget

        larger = [own for own in recipes[1:] if set(own.values()) != {FULL}]
        if not larger or is_within(recipes[0]):
            return recipes[0]
        return larger[bisect_left(larger[:-1], True, key=is_within)]


def _bits(format: Format | None, layer: Any) -> float:
    """All that a layer takes in a format."""
    if format is None:
        return _FULL_BITS * math.prod(layer.shape)
    format.require_fit(layer.width, layer.name)
    if math.isnan(bits := format.bits(layer.shape)):
        raise InputError(f"The size of {format.name} is not known. Set the function's .bits, such as to 4.5.")
    return bits * math.prod(layer.shape)
