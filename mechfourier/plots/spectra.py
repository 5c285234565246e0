"""Charts along a frequency axis that is labelled by period."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechfourier.plots.theme import COLOURS, CONTROL, SEQUENTIAL, add_slider, literal, styled

_TICKS = (2, 2.5, 3, 4, 5, 10, 20, 100)
_HOVER = "period %{customdata[0]:.4g}<br>magnitude %{customdata[1]:.3g}<br>%{customdata[2]:.1f} times the background"
_DETAILS = ["period", "magnitude", "excess"]
SITE_NAMES = {"attn": "attention", "mlp": "MLP", "resid": "residual stream"}


def _label_by_period(figure: go.Figure, rows: int, periods: pd.Series) -> None:
    ticks = _TICKS if periods.nunique() > 12 else sorted(periods.unique())
    figure.update_xaxes(tickvals=[1 / tick for tick in ticks], ticktext=[f"{tick:.3g}" for tick in ticks])
    figure.update_xaxes(range=[-0.005, 0.512], zeroline=False).update_xaxes(title_text="period", row=rows)


def _spaced(peaks: pd.DataFrame) -> pd.DataFrame:
    """The strongest peaks whose labels do not run into each other."""
    kept: dict[int, float] = {}
    for row, period in peaks.sort_values("excess", ascending=False)["period"].items():
        if all(abs(1 / period - other) > 0.02 for other in kept.values()):
            kept[row] = 1 / period
    return peaks.loc[list(kept)]


def spectrum_map(table: pd.DataFrame, peaks: pd.DataFrame, *, value: str, title: str, rows: str = "layer") -> go.Figure:
    """A heat map of `rows` by frequency for each site, with its peaks ringed and their periods named."""
    sites = list(table["site"].unique())
    figure = make_subplots(len(sites), 1, shared_xaxes=True, vertical_spacing=0.16 / len(sites))
    for row, site in enumerate(sites, 1):
        part, found = table[table["site"] == site], peaks[peaks["site"] == site]
        names = list(part[rows].unique())
        layers, step = np.arange(len(names)), max(1, len(names) // (6 if rows == "layer" else 14))
        grid = part[[value, *_DETAILS]].to_numpy(np.float32).reshape(len(layers), -1, 4)
        hover = f"{rows} %{{y}}, {_HOVER}<extra></extra>"
        heat = go.Heatmap(
            z=grid[..., 0], x=1 / grid[0, :, 1], y=layers, customdata=grid[..., 1:], coloraxis="coloraxis"
        )
        figure.add_trace(heat.update(hovertemplate=hover), row=row, col=1)
        ring = {"symbol": "circle-open", "size": 10 if len(layers) <= 24 else 6, "color": COLOURS[1]}
        marks = go.Scatter(
            x=1 / found["period"], y=found[rows].map(names.index), customdata=found[_DETAILS], mode="markers"
        )
        figure.add_trace(marks.update(marker=ring, hovertemplate=f"peak in {hover}", showlegend=False), row=row, col=1)
        top = layers.max() + 0.5
        for period in _spaced(found)["period"]:
            label = {"text": f"{period:.3g}", "font": {"color": COLOURS[1], "size": 12}, "showarrow": False}
            figure.add_annotation(label, x=1 / period, y=top, yshift=9, row=row, col=1)
        axis = {"title_text": f"{SITE_NAMES.get(site, site)}<br>{rows}", "range": [layers.min() - 0.5, top]}
        axis |= {"tickvals": layers[::step].tolist(), "ticktext": [literal(str(name)) for name in names[::step]]}
        figure.update_yaxes(axis, showgrid=False, zeroline=False, row=row, col=1)
    _label_by_period(figure, len(sites), table["period"])
    name = "excess over the background" if value == "excess" else value
    colours = {"colorscale": SEQUENTIAL, "colorbar": {"title": {"text": name, "side": "right"}, "thickness": 14}}
    figure.update_layout(coloraxis=colours | {"cmin": float(value == "excess"), "cmax": float(table[value].max())})
    height = int(np.clip(15 * table[rows].nunique(), 130, 300))
    return styled(figure.update_xaxes(showgrid=False), title, 140 + len(sites) * height)


def spectrum_lines(
    table: pd.DataFrame, peaks: pd.DataFrame, *, title: str, panel: str | None = None, slider: str | None = None
) -> go.Figure:
    """Magnitude by frequency over its background, with peaks named: one panel a `panel`, and a slider over `slider`."""
    panels: Sequence[str] = list(table[panel].unique()) if panel else [""]
    titles = [literal(SITE_NAMES.get(name, str(name))) for name in panels]
    figure = make_subplots(
        len(panels), 1, shared_xaxes=True, subplot_titles=titles, vertical_spacing=0.22 / len(panels)
    )
    groups = []
    for step in table[slider].unique().tolist() if slider else [None]:
        for row, (name, colour) in enumerate(zip(panels, cycle(COLOURS)), 1):
            chosen = {column: wanted for column, wanted in ((panel, name), (slider, step)) if column}
            part, found = (t[(t[list(chosen)] == list(chosen.values())).all(axis=1)] for t in (table, peaks))
            named, frequency, hover = _spaced(found).index, 1 / part["period"], f"{_HOVER}<extra></extra>"
            background = go.Scatter(
                x=frequency, y=part["magnitude"] / part["excess"], name="background", hoverinfo="skip"
            )
            line = go.Scatter(x=frequency, y=part["magnitude"], customdata=part[_DETAILS], hovertemplate=hover)
            marks = go.Scatter(
                x=1 / found["period"], y=found["magnitude"], customdata=found[_DETAILS], hovertemplate=hover
            )
            background.update(
                mode="lines", line={"color": CONTROL, "width": 1}, showlegend=row == 1, legendgroup="null"
            )
            line.update(mode="lines", line={"color": colour, "width": 1.5}, showlegend=False)
            marks.update(
                mode="markers+text",
                text=[f"{period:.3g}" * (row in named) for row, period in found["period"].items()],
                showlegend=False,
            )
            marks.update(textposition="top center", marker={"color": colour, "size": 6}, cliponaxis=False)
            figure.add_traces([background, line, marks], rows=row, cols=1)
            groups += [step] * 3
    _label_by_period(figure, len(panels), table["period"])
    figure.update_yaxes(title_text="magnitude", rangemode="tozero").update_annotations(font_size=13)
    styled(figure, title, 170 + 170 * len(panels))
    return add_slider(figure, groups, slider) if slider else figure
