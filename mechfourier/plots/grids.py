"""Heat maps, in grids of panels."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechfourier.plots.theme import (
    DIVERGING,
    SEQUENTIAL,
    add_slider,
    axis_names,
    colour_bar,
    laid_out,
    literal,
    panels,
    styled,
)


def heatmaps(
    table: pd.DataFrame,
    x: str,
    y: str,
    value: str,
    *,
    title: str,
    facet: str | None = None,
    slider: str | None = None,
    signed: bool = False,
    log_from: float | None = None,
    columns: int = 1,
    labels: Mapping[str, str] | None = None,
) -> go.Figure:
    """Heat maps on one colour scale: a panel for each `facet`, and a slider over `slider`.

    With `log_from`, the colours are logarithmic from that value up.
    """
    table, names = table.assign(**{name: table[name].map(literal) for name in (x, y)}), axis_names(table, labels)
    facets = list(table[facet].unique()) if facet else [None]
    rows, columns, places = laid_out(len(facets), columns)
    layout = {"shared_xaxes": True, "shared_yaxes": True, "vertical_spacing": 0.2 / rows, "horizontal_spacing": 0.04}
    figure = panels(rows, columns, map(str, facets) if facet else (), **layout)
    hover = f"{names[x]} %{{x}}, {names[y]} %{{y}}<br>{names[value]} %{{customdata:.3g}}<extra></extra>"
    steps = table.groupby(slider, sort=False) if slider else [(None, table)]
    groups = []
    for step, part in steps:
        for place, panel in zip(places, facets, strict=True):
            cells = part[part[facet] == panel] if facet else part
            heat = _heatmap(cells, x, y, value, log_from).update(hovertemplate=hover)
            figure.add_trace(heat, **place)
            groups.append(step)
    _set_colours(figure, names[value], float(table[value].abs().max()) or 1.0, signed, log_from)
    figure.update_xaxes(_axis(table[x])).update_xaxes(title_text=names[x], row=rows)
    figure.update_yaxes(_axis(table[y])).update_yaxes(title_text=names[y], col=1)
    styled(figure, title, 150 + rows * int(np.clip(16 * table[y].nunique(), 150, 300)))
    return add_slider(figure, groups, names[slider]) if slider else figure


def _heatmap(cells: pd.DataFrame, x: str, y: str, value: str, log_from: float | None) -> go.Heatmap:
    grid = cells.pivot(index=y, columns=x, values=value).reindex(index=cells[y].unique(), columns=cells[x].unique())
    values = grid.to_numpy(float)
    shades = values if log_from is None else np.log10(np.maximum(values, log_from))
    return go.Heatmap(z=shades, customdata=values, x=grid.columns, y=grid.index, coloraxis="coloraxis")


def _set_colours(figure: go.Figure, name: str, top: float, signed: bool, log_from: float | None) -> None:
    scale = {"colorscale": DIVERGING, "cmin": -top} if signed else {"colorscale": SEQUENTIAL, "cmin": 0}
    # Beside a slider, Plotly's own margin can leave the bar's title outside the figure.
    figure.update_layout(coloraxis={**scale, "cmax": top, "colorbar": colour_bar(name)}, margin_r=140)
    if log_from is not None:
        low, high = np.log10([log_from, max(top, 10 * log_from)])
        decades = np.arange(np.ceil(low), high + 1e-9)
        ticks = {"tickvals": decades, "ticktext": [f"{10**decade:g}" for decade in decades]}
        figure.update_coloraxes(cmin=low, cmax=high, colorbar=ticks)


def _axis(values: pd.Series) -> dict[str, object]:
    axis: dict[str, object] = {"showgrid": False, "zeroline": False, "type": "category"}
    if pd.api.types.is_integer_dtype(values):
        axis["type"] = "linear"
        if values.nunique() <= 6:
            axis["dtick"] = 1
    return axis


def attention_maps(patterns: np.ndarray, tokens: list[str], names: list[str], *, title: str) -> go.Figure:
    """[condition, head, query, key] as a grid, with each head's conditions one above the other."""
    conditions, heads = patterns.shape[:2]
    columns = min(heads, 6)
    rows = conditions * math.ceil(heads / columns)
    cells = [(row % conditions, row // conditions * columns + col) for row in range(rows) for col in range(columns)]
    titles = [literal(f"head {head}, {names[condition]}") if head < heads else "" for condition, head in cells]
    figure = make_subplots(rows, columns, subplot_titles=titles, horizontal_spacing=0.015, vertical_spacing=0.18 / rows)
    axis = [literal(f"{place} {token}") for place, token in enumerate(tokens)]
    hover = "%{y} attends to %{x}<br>with weight %{z:.2f}<extra></extra>"
    for place, (condition, head) in enumerate(cells):
        if head < heads:
            heat = go.Heatmap(z=patterns[condition, head], x=axis, y=axis, coloraxis="coloraxis", hovertemplate=hover)
            figure.add_trace(heat, row=place // columns + 1, col=place % columns + 1)
    frame = {"showticklabels": False, "ticks": "", "mirror": True, "showgrid": False, "type": "category"}
    figure.update_xaxes(**frame).update_yaxes(autorange="reversed", **frame).update_annotations(font_size=11)
    colours = {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": 0.6, "colorbar": {"title": "weight", "thickness": 14}}
    return styled(figure.update_layout(coloraxis=colours), title, 120 + 165 * rows)
