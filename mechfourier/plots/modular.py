"""Charts of modular arithmetic, and of values over a grid of operands."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots import charts
from mechfourier.plots.theme import (
    COLOURS,
    CONTROL,
    DIVERGING,
    SEQUENTIAL,
    colour_bar,
    laid_out,
    literal,
    panels,
    styled,
)

_THRESHOLD = {"color": CONTROL, "width": 1, "dash": "dot"}
_PERIOD_TICKS = (2, 2.5, 5, 10)
_ACCURACIES = {"train_accuracy": ("training pairs", COLOURS[0]), "test_accuracy": ("test pairs", COLOURS[1])}
_LOSSES = {
    "train_loss": ("training pairs", COLOURS[0], "solid"),
    "test_loss": ("test pairs", COLOURS[1], "solid"),
    "restricted_loss": ("restricted", COLOURS[2], "solid"),
    "restricted_control": ("restricted to other frequencies", CONTROL, "dot"),
    "excluded_loss": ("excluded", COLOURS[3], "solid"),
    "excluded_train_loss": ("excluded, on training pairs", COLOURS[3], "dash"),
}


def frequency_bars(table: pd.DataFrame, threshold: float, *, title: str) -> go.Figure:
    """The `logits` and the `embedding` by `frequency`, with those over the threshold named."""
    figure = panels(2, 1, shared_xaxes=True, vertical_spacing=0.08)
    for row, column in enumerate(("logits", "embedding"), 1):
        for is_key, part in table.groupby("key"):
            bars = go.Bar(
                x=part["frequency"],
                y=part[column],
                width=0.8,
                name="key frequencies" if is_key else "others",
                marker_color=COLOURS[0] if is_key else CONTROL,
                text=part["frequency"].astype(str).where(part[column] > threshold, ""),
                textposition="outside",
                constraintext="none",
                cliponaxis=False,
                showlegend=row == 1,
                hovertemplate="frequency %{x}: %{y:.2%}<extra></extra>",
            )
            figure.add_trace(bars, row=row, col=1)
        figure.add_hline(threshold, line=_THRESHOLD, row=row, col=1)
        figure.update_yaxes(title_text=f"share of<br>the {column}", tickformat=".0%", row=row)
    figure.update_xaxes(title_text="frequency", row=2).update_layout(barmode="overlay")
    return styled(figure, title, 480)


def circles(points: Mapping[str, np.ndarray], *, title: str) -> go.Figure:
    """For each named plane, the residues at their `[number, 2]` places."""
    rows, columns, cells = laid_out(len(points))
    figure = panels(rows, columns, points, horizontal_spacing=0.03, vertical_spacing=0.08)
    for cell, xy in zip(cells, points.values(), strict=True):
        numbers = go.Scatter(
            x=xy[:, 0],
            y=xy[:, 1],
            text=[str(number) for number in range(len(xy))],
            mode="text",
            textfont={"size": 9, "color": COLOURS[0]},
            hovertemplate="%{text}<extra></extra>",
            showlegend=False,
        )
        figure.add_trace(numbers, **cell).update_yaxes(scaleanchor=figure.data[-1].xaxis, **cell)
    bare = {"showticklabels": False, "ticks": "", "showgrid": False, "showline": False}
    return styled(figure.update_xaxes(bare).update_yaxes(bare), title, 130 + 290 * rows)


def logit_map(grid: np.ndarray, axes: tuple[str, str], *, title: str) -> go.Figure:
    """A square grid, with its first axis across."""
    hover = f"{axes[0]} = %{{x}}, {axes[1]} = %{{y}}<br>logit %{{z:.3g}}<extra></extra>"
    figure = go.Figure(go.Heatmap(z=grid.T, colorscale=SEQUENTIAL, colorbar=colour_bar("logit"), hovertemplate=hover))
    figure.update_xaxes(title_text=axes[0], showgrid=False, zeroline=False)
    figure.update_yaxes(title_text=axes[1], showgrid=False, zeroline=False)
    return styled(figure, title, 480)


def neuron_tuning(neurons: pd.DataFrame, threshold: float, *, title: str) -> go.Figure:
    """Each neuron's `share` at its best `frequency`, under the count of those over the threshold."""
    figure = charts.chart(
        "scatter",
        neurons.assign(layer=neurons["layer"].map("layer {}".format)),
        "frequency",
        "share",
        color="layer",
        labels={"share": "share of its variance"},
        percent=True,
        hover_data={"neuron": True},
        opacity=0.4,
        title=title,
    )
    for frequency, count in neurons["frequency"][neurons["share"] > threshold].value_counts().items():
        figure.add_annotation(x=frequency, y=1.05, text=str(count), showarrow=False)
    figure.update_xaxes(rangemode="tozero").update_yaxes(range=[0, 1.1])
    return figure.add_hline(threshold, line=_THRESHOLD)


def progress_curves(table: pd.DataFrame, axis: str, *, title: str) -> go.Figure:
    """Accuracy above, and the losses below on a logarithmic scale."""
    accuracies, losses = _ACCURACIES, _LOSSES
    if "test_accuracy" not in table:
        accuracies = {"accuracy": ("all pairs", COLOURS[0])}
        losses = {"loss": ("all pairs", COLOURS[0], "solid"), **_LOSSES}
    figure = panels(2, 1, shared_xaxes=True, vertical_spacing=0.05, row_heights=[0.35, 0.65])
    shared = {"x": table[axis].map(literal), "mode": "lines+markers", "marker_size": 4}
    for column, (name, colour) in accuracies.items():
        line = go.Scatter(shared, y=table[column], name=name, legendgroup=name, line_color=colour, showlegend=False)
        figure.add_trace(line, row=1, col=1)
    for column, (name, colour, dash) in losses.items():
        if column in table:
            line = go.Scatter(
                shared, y=table[column], name=name, legendgroup=name, line={"color": colour, "dash": dash}
            )
            figure.add_trace(line, row=2, col=1)
    figure.update_yaxes(title_text="accuracy", tickformat=".0%", range=[0, 1.04], row=1)
    figure.update_yaxes(title_text="loss", type="log", exponentformat="power", dtick=1, row=2)
    figure.update_xaxes(type="linear" if axis == "step" else "category").update_xaxes(title_text=axis, row=2)
    return styled(figure, title, 600)


def measure_curves(table: pd.DataFrame, axis: str, *, title: str) -> go.Figure:
    columns = ("key_share", "circularity", "gradient_symmetricity", "distance_irrelevance")
    names = {column: column.replace("_", " ") for column in columns if table[column].notna().any()}
    return charts.lines(table, axis, names, "value", labels={"value": ""}, title=title)


def grid_and_spectrum(
    grid: np.ndarray, spectrum: np.ndarray, operands: tuple[range, range], *, by_period: bool, title: str
) -> go.Figure:
    """A grid `[a, b]`, and beside it the shares of its terms, which come in the order of `fft2`."""
    figure = panels(1, 2, ["value", "share of the variance"], horizontal_spacing=0.2)
    is_signed = np.nanmin(grid) < 0 < np.nanmax(grid)
    values = go.Heatmap(
        z=grid.T,
        x=list(operands[0]),
        y=list(operands[1]),
        colorscale=DIVERGING if is_signed else SEQUENTIAL,
        zmid=0 if is_signed else None,
        colorbar={"x": 0.405, "thickness": 12},
        hovertemplate="a = %{x}, b = %{y}<br>%{z:.3g}<extra></extra>",
    )
    across, up = (np.arange(size) - size // 2 for size in grid.shape)
    shares = np.fft.fftshift(spectrum).T
    ticks = np.linspace(0, math.sqrt(shares.max()), 5)
    terms = go.Heatmap(
        z=np.sqrt(shares),  # So that the weaker waves show too.
        x=across,
        y=up,
        customdata=shares,
        colorscale=SEQUENTIAL,
        zmin=0,
        colorbar={"thickness": 12, "tickvals": ticks, "ticktext": [f"{tick**2:.1%}" for tick in ticks]},
        hovertemplate="frequency %{x} in a, %{y} in b<br>%{customdata:.2%}, and as much opposite<extra></extra>",
    )
    figure.add_traces([values, terms], rows=1, cols=[1, 2])
    for update, name, size in ((figure.update_xaxes, "a", len(across)), (figure.update_yaxes, "b", len(up))):
        update(showgrid=False, zeroline=False)
        update(title_text=name, col=1)
        update(_period_axis(name, size) if by_period else {"title_text": f"frequency in {name}"}, col=2)
    return styled(figure, title, 490)


def _period_axis(name: str, size: int) -> dict[str, object]:
    periods = [sign * period for period in _PERIOD_TICKS if period <= size for sign in (1, -1)]
    return {
        "title_text": f"period in {name}",
        "tickvals": [0, *(size / period for period in periods)],
        "ticktext": ["∞", *(f"{period:g}" for period in periods)],
        "tickangle": 0,
        "tickfont_size": 10,
    }
