"""Charts along an axis of periods, or of frequencies where a table has those.

A period's place is the square root of its frequency. By frequency itself, every period above 50 would crowd into the
first 4% of the axis; by its logarithm, the bin of period 2 would be thinner than a pixel.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.theme import (
    COLOURS,
    CONTROL,
    SEQUENTIAL,
    SITE_NAMES,
    add_slider,
    colour_bar,
    literal,
    panels,
    styled,
)

PLURALS = {"period": "periods", "frequency": "frequencies"}

_TICKS = (2, 2.5, 3, 4, 5, 10, 20, 50, 100)
_TICK_GAP, _LABEL_GAP = 0.04, 0.035
"""How far apart two labels must lie on the axis, which is about 0.7 long."""
_MARGIN = 0.007
_THINNEST = 0.02
"""In a heat map, a wave that is stronger than its neighbours covers at least this share of the axis."""


class _Axis(ABC):
    """Where the waves of a table's rows lie, and what they are called."""

    column: str
    label_gap: float

    def __init__(self, table: pd.DataFrame) -> None:
        self.waves = table[self.column]
        self.details = [self.column, "magnitude", "excess"]
        self.hover = (
            f"{self.column} %{{customdata[0]:.4g}}<br>magnitude %{{customdata[1]:.3g}}<br>"
            "%{customdata[2]:.1f} times the background<extra></extra>"
        )

    @abstractmethod
    def place(self, waves: Any) -> np.ndarray: ...

    @abstractmethod
    def bin_edges(self) -> np.ndarray:
        """Where each component's bin starts, and where the last ends. Component k covers k - ½ to k + ½."""

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """The axis's range and ticks."""

    def label(self, figure: go.Figure, rows: int) -> None:
        figure.update_xaxes(self.layout(), zeroline=False).update_xaxes(title_text=self.column, row=rows)

    def apart(self, waves: Iterable[float], gap: float) -> list[float]:
        """Those waves whose labels do not run into that of an earlier one."""
        kept: list[float] = []
        for wave in waves:
            if all(abs(self.place(wave) - self.place(other)) > gap for other in kept):
                kept.append(wave)
        return kept

    def named(self, peaks: pd.DataFrame) -> pd.Series:
        """The strongest peaks that there is room to name."""
        strongest = peaks.sort_values("excess", ascending=False)[self.column].drop_duplicates()
        return strongest[strongest.isin(self.apart(strongest, self.label_gap))]


class _Periods(_Axis):
    column, label_gap = "period", _LABEL_GAP

    def place(self, waves: Any) -> np.ndarray:
        return np.asarray(waves, dtype=float) ** -0.5

    def bin_edges(self) -> np.ndarray:
        edges = np.sqrt((np.arange(self.waves.nunique() + 1) + 0.5) / self.waves.max())
        edges[-1] += _MARGIN  # Period 2 has no neighbour on this side to lend it room.
        return edges

    def layout(self) -> dict[str, Any]:
        periods, longest = self.waves, self.waves.max()
        wanted = [tick for tick in _TICKS if tick < longest] if periods.nunique() > 12 else sorted(periods.unique())
        ticks = sorted(self.apart([longest, *wanted], _TICK_GAP))
        first_edge, last_edge = np.sqrt([0.5 / longest, 1 / periods.min() + 0.5 / longest])
        labels = {"tickvals": self.place(ticks).tolist(), "ticktext": [_wave_text(tick) for tick in ticks]}
        return {**labels, "tickangle": 0, "tickfont_size": 11, "range": [first_edge, last_edge + _MARGIN]}


class _Frequencies(_Axis):
    column = "frequency"

    def __init__(self, table: pd.DataFrame) -> None:
        super().__init__(table)
        self.label_gap = self.waves.max() / 40

    def place(self, waves: Any) -> np.ndarray:
        return np.asarray(waves, dtype=float)

    def bin_edges(self) -> np.ndarray:
        return np.arange(self.waves.max() + 1) + 0.5

    def layout(self) -> dict[str, Any]:
        return {"range": [0.5, self.waves.max() + 0.5], "dtick": 1 if self.waves.max() <= 30 else None, "tickangle": 0}


def _axis_of(table: pd.DataFrame) -> _Axis:
    has_frequencies = "frequency" in table and table["frequency"].notna().all()
    return _Frequencies(table) if has_frequencies else _Periods(table)


def axis_name(table: pd.DataFrame) -> str:
    """What this table's waves go by: "period" or "frequency"."""
    return _axis_of(table).column


def wave_names(table: pd.DataFrame) -> dict[float, str]:
    """What to call the wave of each of this table's periods."""
    column = axis_name(table)
    return {period: f"{column} {wave:.4g}" for period, wave in zip(table["period"], table[column], strict=True)}


def _wave_text(wave: float) -> str:
    return f"{wave:.0f}" if wave >= 100 else f"{wave:.3g}"


def spectrum_map(table: pd.DataFrame, peaks: pd.DataFrame, *, value: str, title: str, rows: str = "layer") -> go.Figure:
    """A heat map of `rows` by period for each site, with its peaks ringed and their periods named."""
    sites, axis = list(table["site"].unique()), _axis_of(table)
    figure = panels(len(sites), 1, shared_xaxes=True, vertical_spacing=0.16 / len(sites))
    for panel, site in enumerate(sites, 1):
        _add_map(figure, panel, table[table["site"] == site], peaks[peaks["site"] == site], value, rows)
        figure.update_yaxes(title_text=f"{SITE_NAMES.get(site, site)}<br>{rows}", row=panel)
    axis.label(figure, len(sites))
    lowest = 1.0 if value == "excess" else 0.0
    colours = {
        "colorscale": SEQUENTIAL,
        "colorbar": colour_bar(value),
        "cmin": lowest,
        "cmax": float(table[value].max()),
    }
    figure.update_layout(coloraxis=colours).update_xaxes(showgrid=False)
    height = int(np.clip(15 * table[rows].nunique(), 130, 300))
    return styled(figure, title, 140 + len(sites) * height)


def _add_map(figure: go.Figure, panel: int, table: pd.DataFrame, peaks: pd.DataFrame, value: str, rows: str) -> None:
    names, axis = list(table[rows].unique()), _axis_of(table)
    heights = np.arange(len(names))
    grid = table[[value, *axis.details]].to_numpy(np.float32).reshape(len(names), -1, 4)
    grid = _widened(grid, axis.place(grid[0, :, 1]))
    hover = f"{rows} %{{y}}, {axis.hover}"
    heat = go.Heatmap(
        z=grid[..., 0],
        x=axis.bin_edges(),
        y=heights,
        customdata=grid[..., 1:],
        coloraxis="coloraxis",
        hovertemplate=hover,
    )
    rings = go.Scatter(
        x=axis.place(peaks[axis.column]),
        y=peaks[rows].map(names.index),
        customdata=peaks[axis.details],
        mode="markers",
        marker={"symbol": "circle-open", "size": 10 if len(names) <= 24 else 6, "color": COLOURS[1]},
        hovertemplate=f"peak in {hover}",
        showlegend=False,
    )
    figure.add_traces([heat, rings], rows=panel, cols=1)
    top = len(names) - 0.5
    for wave in axis.named(peaks):
        label = {"text": _wave_text(wave), "font": {"color": COLOURS[1], "size": 12}, "showarrow": False}
        figure.add_annotation(label, x=float(axis.place(wave)), y=top, yshift=9, row=panel, col=1)
    most_ticks = 6 if rows == "layer" else 14
    step = max(1, len(names) // most_ticks)
    ticks = {"tickvals": heights[::step].tolist(), "ticktext": [literal(str(name)) for name in names[::step]]}
    figure.update_yaxes(ticks, range=[-0.5, top], showgrid=False, zeroline=False, row=panel)


def _widened(grid: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Where bins are too thin to see, each cell shows the strongest wave near it."""
    reach = _THINNEST * np.ptp(places) / 2
    starts, ends = np.searchsorted(places, places - reach), np.searchsorted(places, places + reach, side="right")
    values = np.nan_to_num(grid[..., 0], nan=-np.inf)
    strongest = [start + values[:, start:end].argmax(1) for start, end in zip(starts, ends, strict=True)]
    return np.take_along_axis(grid, np.stack(strongest, axis=1)[..., None], axis=1)


def spectrum_lines(
    table: pd.DataFrame, peaks: pd.DataFrame, *, title: str, panel: str | None = None, slider: str | None = None
) -> go.Figure:
    """Magnitude by period over its background, with peaks named: one panel a `panel`, and a slider over `slider`."""
    names = list(table[panel].unique()) if panel else [""]
    steps = table[slider].unique().tolist() if slider else [None]
    titles = [SITE_NAMES.get(name, str(name)) for name in names]
    figure = panels(len(names), 1, titles, shared_xaxes=True, vertical_spacing=0.22 / len(names))
    traces, rows, groups, axis = list[Any](), list[int](), list[Any](), _axis_of(table)
    for step in steps:
        step_table, step_peaks = _where(table, slider, step), _where(peaks, slider, step)
        for row, (name, colour) in enumerate(zip(names, cycle(COLOURS)), 1):
            own = _lines(axis, _where(step_table, panel, name), _where(step_peaks, panel, name), colour, row == 1)
            traces, rows, groups = traces + own, rows + [row] * len(own), groups + [step] * len(own)
    figure.add_traces(traces, rows=rows, cols=1)
    axis.label(figure, len(names))
    figure.update_yaxes(title_text="magnitude", rangemode="tozero").update_annotations(yshift=10)
    styled(figure, title, 170 + 170 * len(names))
    return add_slider(figure, groups, slider) if slider else figure


def _where(table: pd.DataFrame, column: str | None, wanted: object) -> pd.DataFrame:
    return table[table[column] == wanted] if column else table


def _lines(axis: _Axis, table: pd.DataFrame, peaks: pd.DataFrame, colour: str, in_legend: bool) -> list[dict[str, Any]]:
    """One spectrum's background, the spectrum itself, and its peaks. Plotly checks a plain dict only once."""

    def trace(rows: pd.DataFrame, **style: Any) -> dict[str, Any]:
        values = {"x": axis.place(rows[axis.column]), "y": rows["magnitude"].to_numpy()}
        hover = {"customdata": rows[axis.details].to_numpy(), "hovertemplate": axis.hover}
        return {"type": "scatter", "mode": "lines", "showlegend": False} | values | hover | style

    background, named = (table["magnitude"] / table["excess"]).to_numpy(), axis.named(peaks).index
    labels = [_wave_text(wave) if row in named else "" for row, wave in peaks[axis.column].items()]
    legend = {"name": "background", "legendgroup": "null", "showlegend": in_legend}
    no_hover = {"hoverinfo": "skip", "hovertemplate": None, "customdata": None}
    text = {"text": labels, "textposition": "top center", "cliponaxis": False}
    return [
        trace(table, y=background, line={"color": CONTROL, "width": 1}, **legend, **no_hover),
        trace(table, line={"color": colour, "width": 1.5}),
        trace(peaks, mode="markers+text", marker={"color": colour, "size": 6}, **text),
    ]
