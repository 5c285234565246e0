"""Fitted planes, and the interventions that they give."""

import math
from dataclasses import dataclass, field
from numbers import Real
from reprlib import repr as brief
from typing import ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import OUTSIDE_BLOCKS, Indices, Point, Positions, as_indices
from mechfourier.core.errors import InputError
from mechfourier.core.projection import LowRankMap, null_projection
from mechfourier.core.result import Result
from mechfourier.fourier.hidden.planes.edits import OnPlanes, PlaneRemoval
from mechfourier.fourier.hidden.reading import GLOSSARY, best_rows, failures
from mechfourier.fourier.hidden.waves import Waves, as_periods, named
from mechfourier.fourier.space import Periods
from mechfourier.plots import planes as plots
from mechfourier.plots.spectra import PLURALS, wave_names
from mechfourier.study import Intervention

_SHOWN = ["frequency", "period", "layer", "readable", "readable_from", "r2", "r2_low", "r2_high", "token_r2"]
_SHOWN += ["control_r2", "p_value"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Planes(Result):
    """For each `layer` and `period`: how well a number's waves are read from the state, as `r2` on held-out problems.

    `token_r2` is the same from the prompt's tokens alone, and `control_r2` for the values in a scrambled order.
    `remove` and `steer` test whether the model uses what can be read.

    Attributes:
        of: The name of the number.
        site: Where the states were read.
        position: At which token they were read.
        digit: The place of the digit that the problems asked for, or None.
        layers: The layers of the tensors' first axis. The site "embed" counts as layer -1.
        periods: The periods, given or found. Each has a cosine and a sine as its waves; period 2 has only a cosine.
        whole: Whether the number is whole. If it is not, period 2 has a sine too.
        writers: Where the waves are written.
        readers: What reads them. In each layer, the writer times the reader is the identity.
        means: The mean state.
        wave_mean: The waves' mean.
        values: The number in each held-out problem.
        readings: The waves as they were read from each held-out problem.
        fitted: A checksum of each problem that was used, so that a test can tell whether its own are new.
        targets: The answers, or their digits, that occur among those problems.
        draws: The R² of every scrambled order.
        scan: If the periods were found, every candidate's R² on unseen values.
        decoy: The planes of a second number in the same states, or None.
        circle: For a model without a tokenizer, the number of residues. Tables then give each period's `frequency`.
    """

    title = "Fitted planes"
    glossary: ClassVar = {
        **GLOSSARY,
        "readable_from": ("label", "The first layer in which the period is readable."),
        "layer": ("label", "The layer in which it is read best, counting from 0."),
        "r2": ("number", "The share of the waves' variance that is read on held-out problems."),
        "control_r2": ("number", "The mean R² for the same values in a scrambled order."),
        "token_r2": ("number", "The R² of a linear fit on the prompt's one-hot tokens, with no model."),
        "decoy_r2": ("number", "The R² of the decoy's waves in the same layer."),
    }

    of: str
    site: str
    position: Positions
    digit: int | None
    layers: tuple[int, ...]
    periods: tuple[float, ...]
    whole: bool
    writers: Float[Tensor, "layer wave width"]
    readers: Float[Tensor, "layer width wave"]
    means: Float[Tensor, "layer width"]
    wave_mean: Float[Tensor, " wave"]
    values: Float[Tensor, " held_out"]
    readings: Float[Tensor, "layer held_out wave"]
    fitted: Int[Tensor, " problem"]
    targets: Int[Tensor, " target"]
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    scan: pd.DataFrame = field(default_factory=pd.DataFrame)
    decoy: "Planes | None" = None
    circle: int | None = None

    def remove(self, *, layers: Indices | None = None, periods: Periods | None = None) -> Intervention:
        """Project each state's deviation from the mean off the planes.

        Its controls are as many random directions, and a random push of the same length.

        Args:
            layers: The layers to act in, each with its own planes. By default, all that were fitted.
            periods: The periods to remove. By default, all.
        """
        chosen, maps, centres = self._chosen_periods(periods), {}, {}
        for layer in self._chosen_layers(layers):
            maps[self._point(layer)] = null_projection(self.writer(layer, periods=chosen))
            centres[self._point(layer)] = self.means[self.layers.index(layer)].clone()
        return PlaneRemoval(f"remove the planes of {self.of}, periods {named(chosen)}", maps, centres, self.position)

    def steer(self, shift: float, *, layers: Indices | None = None, periods: Periods | None = None) -> Intervention:
        """Turn the planes, so that a state which held the number v holds v + `shift`.

        Its control is a random push of the same length.

        Args:
            shift: How far to move the number.
            layers: The layer to act in. By default, `best_layer`. The outputs of modules may be turned in several.
            periods: The periods to turn. By default, all.
        """
        is_number = isinstance(shift, Real) and not isinstance(shift, bool) and abs(shift) <= 2**53
        if not is_number or (self.whole and shift % 1):
            raise InputError(f"shift={brief(shift)} must be a {'whole' if self.whole else 'finite'} number.")
        chosen = self._chosen_periods(periods)
        where = self._chosen_layers(self.best_layer if layers is None else layers)
        if self.site == "resid" and len(where) > 1:
            raise InputError(
                "The residual carries a turn on to later layers, which would turn it again. Give one layer."
            )
        turn = self._waves.turn(shift, chosen)
        change, maps, centres = torch.eye(len(turn)) - turn, {}, {}
        for layer in where:
            maps[self._point(layer)] = LowRankMap(self.reader(layer) @ change, self.writer(layer))
            # The circles' own centre: the mean state is off it wherever the values are unevenly spread.
            centres[self._point(layer)] = self.means[self.layers.index(layer)] - self.wave_mean @ self.writer(layer)
        action = f"turn the planes of {self.of} by {shift:g}, periods {named(chosen)}"
        return OnPlanes(action, maps, centres, self.position)

    def writer(self, layer: int, *, periods: Periods | None = None) -> Float[Tensor, "wave width"]:
        """The directions along which a layer holds each wave, as `[wave, width]`.

        Args:
            layer: One of the layers that were fitted.
            periods: The periods whose waves you want. By default, all that were fitted.
        """
        return self.writers[self._place(layer), self._waves.columns(self._chosen_periods(periods))]

    def reader(self, layer: int, *, periods: Periods | None = None) -> Float[Tensor, "width wave"]:
        """The `[width, wave]` matrix that reads the waves from a state's deviation from the mean.

        Args:
            layer: One of the layers that were fitted.
            periods: The periods whose waves you want. By default, all that were fitted.
        """
        return self.readers[self._place(layer)][:, self._waves.columns(self._chosen_periods(periods))]

    @property
    def best_layer(self) -> int:
        """The layer with the highest mean R²."""
        self._chosen_periods(None)
        return int(self.table.groupby("layer")["r2"].mean().fillna(-math.inf).idxmax())

    def summary(self) -> str:
        plural = PLURALS[wave := "period" if self.circle is None else "frequency"]
        if not self.periods:
            return f"For {self._subject}, no {wave} is read better than from the tokens and in a scrambled order."
        best = self.overview()
        by_layer = best[best["readable"]].groupby("readable_from")[wave]
        read = [f"{named(own)} from layer {layer}" for layer, own in by_layer]
        sentences = [f"For {self._subject}, no {wave} is readable."]
        if read:
            most = best["r2"][best["readable"]].max()
            kind = plural if best["readable"].sum() > 1 else wave
            sentences = [f"The waves of {self._subject} are readable at {kind} {'; '.join(read)}."]
            order = " and a scrambled order" if best["p_value"].notna().any() else ". No scrambled order was drawn"
            sentences.append(f"The best reaches an R² of {most:.2f}, beyond the prompt's own tokens{order}.")
        for reason, own in failures(best, "r2", self.provenance):
            sentences.append(f"{(wave if len(own) == 1 else plural).capitalize()} {named(own[wave])} {reason}.")
        if self.decoy is not None and len(also := self.decoy.overview().query("readable")):
            sentences.append(f"The decoy, {self.decoy.of}, is readable too, at {named(also[wave])}.")
        if read:
            sentences.append("Only an intervention shows whether the model uses them.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """Each period in the layer where it is read best."""
        best = best_rows(self.table, "period", "r2")
        first = self.table[self.table["readable"]].groupby("period")["layer"].min()
        shown = best.assign(readable_from=best["period"].map(first).astype("Int64")).filter(_SHOWN)
        if self.decoy is None:
            return shown
        decoy = self.decoy.table[["layer", "period", "r2"]].rename(columns={"r2": "decoy_r2"})
        return shown.merge(decoy, how="left")

    def figure(self) -> Figure:
        """The R² of each period by layer, or the scan if it found no period."""
        if not self.periods:
            return plots.scan(self.scan, title=f"No period of {self.of} stands out")
        tables = {self.of: self.table}
        if self.decoy is not None:
            tables[f"{self.decoy.of} (decoy)"] = self.decoy.table
        return plots.fit_by_layer(tables, title=f"Reading the waves of {self._subject}")

    def circle_figure(self, *, layer: int | None = None) -> Figure:
        """Draw the held-out problems on each period's plane.

        Args:
            layer: The layer to draw. By default, `best_layer`.
        """
        layer = self.best_layer if layer is None else layer
        readings = self.readings[self._place(layer)]
        planes = {period: readings[:, self._waves.columns([period])].numpy() for period in self.periods}
        title = f"The planes of {self._subject}, layer {layer}"
        return plots.circles(planes, self.values.numpy(), wave_names(self.table), title=title)

    def figures(self) -> list[Figure]:
        figures = [self.figure()]
        if self.periods:
            figures.append(self.circle_figure())
            if len(self.scan):
                figures.append(plots.scan(self.scan, title=f"Finding the periods of {self.of}"))
        return figures

    @property
    def _waves(self) -> Waves:
        return Waves(self.periods, self.whole)

    @property
    def _subject(self) -> str:
        name = "the answer" if self.of == "answer" else self.of
        if self.digit is None:
            return name
        place = {0: "the units digit", 1: "the tens digit"}.get(self.digit, f"digit {self.digit}")
        return f"{name} before {place}"

    def _point(self, layer: int) -> Point:
        return Point(self.site, None if self.site in OUTSIDE_BLOCKS else layer)

    def _place(self, layer: int) -> int:
        if layer not in self.layers:
            raise InputError(f"No planes were fitted in layer {brief(layer)}, only in layers {list(self.layers)}.")
        return self.layers.index(layer)

    def _chosen_layers(self, layers: Indices | None) -> tuple[int, ...]:
        chosen = self.layers if layers is None else as_indices("layers", layers, negative=True)
        if not chosen:
            raise InputError("layers= is empty. Leave it out, or give some of the layers that were fitted.")
        return tuple(self.layers[self._place(layer)] for layer in chosen)

    def _chosen_periods(self, periods: Periods | None) -> tuple[float, ...]:
        """The fitted periods that are meant. One may be written as it is shown: 3.33 for 10/3."""
        if not self.periods:
            raise InputError(f"No period of {self.of} was found, so there are no planes. Give periods= to fit_planes.")
        if periods is None:
            return self.periods
        meant = set()
        for period in as_periods(periods):
            distance, nearest = min((abs(own / period - 1), own) for own in self.periods)
            if distance > 2e-3:
                raise InputError(f"Period {period:g} was not fitted. These planes have periods {named(self.periods)}.")
            meant.add(nearest)
        return tuple(period for period in self.periods if period in meant)
