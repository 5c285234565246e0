"""Charts along an axis of periods.

A period's place is the square root of its frequency. By frequency itself, every period above 50 would crowd into the
first 4% of the axis; by its logarithm, the bin of period 2 would be thinner than a pixel.
"""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechfourier.plots.theme import COLOURS, CONTROL, SEQUENTIAL, add_slider, literal, styled

SITE_NAMES = {"attn": "attention", "mlp": "MLP", "resid": "residual stream"}

_TICKS = (2, 2.5, 3, 4, 5, 10, 20, 50, 100)
_TICK_GAP, _LABEL_GAP = 0.04, 0.035
"""How far apart two labels must lie on the axis, which is about 0.7 long."""
_DETAILS = ["period", "magnitude", "excess"]
_HOVER = (
    "period %{customdata[0]:.4g}<br>magnitude %{customdata[1]:.3g}<br>"
    "%{customdata[2]:.1f} times the background<extra></extra>"
)


def _place(periods: Any) -> np.ndarray:
    return np.asarray(periods, dtype=float) ** -0.5


def _bin_edges(periods: pd.Series) -> np.ndarray:
    """Where each component's bin starts, and where the last ends. Component k covers k - ½ to k + ½."""
    return np.sqrt((np.arange(periods.nunique() + 1) + 0.5) / periods.max())


def _period_text(period: float) -> str:
    return f"{period:.0f}" if period >= 100 else f"{period:.3g}"


def _apart(periods: Iterable[float], gap: float) -> list[float]:
    """Those periods whose labels do not run into that of an earlier one."""
    kept: list[float] = []
    for period in periods:
        if all(abs(_place(period) - _place(other)) > gap for other in kept):
            kept.append(period)
    return kept


def _named_peaks(peaks: pd.DataFrame) -> pd.DataFrame:
    """The strongest peaks that there is room to name."""
    strongest = peaks.sort_values("excess", ascending=False).drop_duplicates("period")
    return strongest[strongest["period"].isin(_apart(strongest["period"], _LABEL_GAP))]


def _label_by_period(figure: go.Figure, rows: int, periods: pd.Series) -> None:
    longest = periods.max()
    wanted = [tick for tick in _TICKS if tick < longest] if periods.nunique() > 12 else sorted(periods.unique())
    ticks = sorted(_apart([longest, *wanted], _TICK_GAP))
    first_edge, last_edge = np.sqrt([0.5 / longest, 1 / periods.min() + 0.5 / longest])
    figure.update_xaxes(tickvals=_place(ticks).tolist(), ticktext=[_period_text(tick) for tick in ticks], tickangle=0)
    figure.update_xaxes(range=[first_edge, last_edge + 0.01], zeroline=False)
    figure.update_xaxes(title_text="period", row=rows)


def spectrum_map(table: pd.DataFrame, peaks: pd.DataFrame, *, value: str, title: str, rows: str = "layer") -> go.Figure:
    """A heat map of `rows` by period for each site, with its peaks ringed and their periods named."""
    sites = list(table["site"].unique())
    figure = make_subplots(len(sites), 1, shared_xaxes=True, vertical_spacing=0.16 / len(sites))
    for panel, site in enumerate(sites, 1):
        _add_map(figure, panel, table[table["site"] == site], peaks[peaks["site"] == site], value, rows)
        figure.update_yaxes(title_text=f"{SITE_NAMES.get(site, site)}<br>{rows}", row=panel)
    _label_by_period(figure, len(sites), table["period"])
    lowest = 1.0 if value == "excess" else 0.0
    bar = {"title": {"text": value, "side": "right"}, "thickness": 14}
    colours = {"colorscale": SEQUENTIAL, "colorbar": bar, "cmin": lowest, "cmax": float(table[value].max())}
    figure.update_layout(coloraxis=colours).update_xaxes(showgrid=False)
    height = int(np.clip(15 * table[rows].nunique(), 130, 300))
    return styled(figure, title, 140 + len(sites) * height)


def _add_map(figure: go.Figure, panel: int, table: pd.DataFrame, peaks: pd.DataFrame, value: str, rows: str) -> None:
    names = list(table[rows].unique())
    heights = np.arange(len(names))
    grid = table[[value, *_DETAILS]].to_numpy(np.float32).reshape(len(names), -1, 4)
    hover = f"{rows} %{{y}}, {_HOVER}"
    heat = go.Heatmap(
        z=grid[..., 0],
        x=_bin_edges(table["period"]),
        y=heights,
        customdata=grid[..., 1:],
        coloraxis="coloraxis",
        hovertemplate=hover,
    )
    rings = go.Scatter(
        x=_place(peaks["period"]),
        y=peaks[rows].map(names.index),
        customdata=peaks[_DETAILS],
        mode="markers",
        marker={"symbol": "circle-open", "size": 10 if len(names) <= 24 else 6, "color": COLOURS[1]},
        hovertemplate=f"peak in {hover}",
        showlegend=False,
    )
    figure.add_traces([heat, rings], rows=panel, cols=1)
    top = len(names) - 0.5
    for period in _named_peaks(peaks)["period"]:
        label = {"text": _period_text(period), "font": {"color": COLOURS[1], "size": 12}, "showarrow": False}
        figure.add_annotation(label, x=float(_place(period)), y=top, yshift=9, row=panel, col=1)
    most_ticks = 6 if rows == "layer" else 14
    step = max(1, len(names) // most_ticks)
    ticks = {"tickvals": heights[::step].tolist(), "ticktext": [literal(str(name)) for name in names[::step]]}
    figure.update_yaxes(ticks, range=[-0.5, top], showgrid=False, zeroline=False, row=panel)


def spectrum_lines(
    table: pd.DataFrame, peaks: pd.DataFrame, *, title: str, panel: str | None = None, slider: str | None = None
) -> go.Figure:
    """Magnitude by period over its background, with peaks named: one panel a `panel`, and a slider over `slider`."""
    panels = list(table[panel].unique()) if panel else [""]
    steps = table[slider].unique().tolist() if slider else [None]
    titles = [literal(SITE_NAMES.get(name, str(name))) for name in panels]
    figure = make_subplots(
        len(panels), 1, shared_xaxes=True, subplot_titles=titles, vertical_spacing=0.22 / len(panels)
    )
    groups = []
    for step in steps:
        step_table, step_peaks = _where(table, slider, step), _where(peaks, slider, step)
        for row, (name, colour) in enumerate(zip(panels, cycle(COLOURS)), 1):
            traces = _lines(_where(step_table, panel, name), _where(step_peaks, panel, name), colour, row == 1)
            figure.add_traces(traces, rows=row, cols=1)
            groups += [step] * len(traces)
    _label_by_period(figure, len(panels), table["period"])
    figure.update_yaxes(title_text="magnitude", rangemode="tozero").update_annotations(font_size=13)
    styled(figure, title, 170 + 170 * len(panels))
    return add_slider(figure, groups, slider) if slider else figure


def _where(table: pd.DataFrame, column: str | None, wanted: object) -> pd.DataFrame:
    return table[table[column] == wanted] if column else table


def _lines(table: pd.DataFrame, peaks: pd.DataFrame, colour: str, in_legend: bool) -> list[go.Scatter]:
    """One spectrum's background, the spectrum itself, and its peaks."""
    places, named = _place(table["period"]), _named_peaks(peaks).index
    background = go.Scatter(
        x=places,
        y=table["magnitude"] / table["excess"],
        name="background",
        mode="lines",
        line={"color": CONTROL, "width": 1},
        hoverinfo="skip",
        showlegend=in_legend,
        legendgroup="null",
    )
    spectrum = go.Scatter(
        x=places,
        y=table["magnitude"],
        customdata=table[_DETAILS],
        mode="lines",
        line={"color": colour, "width": 1.5},
        hovertemplate=_HOVER,
        showlegend=False,
    )
    marks = go.Scatter(
        x=_place(peaks["period"]),
        y=peaks["magnitude"],
        customdata=peaks[_DETAILS],
        mode="markers+text",
        marker={"color": colour, "size": 6},
        text=[_period_text(period) if row in named else "" for row, period in peaks["period"].items()],
        textposition="top center",
        cliponaxis=False,
        hovertemplate=_HOVER,
        showlegend=False,
    )
    return [background, spectrum, marks]
