"""Figures of fitted planes: the circles themselves, and their fit and effect by layer."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.grids import heatmaps
from mechfourier.plots.spectra import axis_name, wave_names
from mechfourier.plots.theme import COLOURS, CONTROL, SITE_NAMES, error_bars, laid_out, literal, panels, styled

_MOST_CIRCLES = 12
_MOST_LABELS = 12
_VISIBLE = 0.05
_BELOW = {"orientation": "h", "y": -0.22, "yanchor": "top"}


def circles(
    planes: Mapping[float, np.ndarray], values: np.ndarray, names: Mapping[float, str], *, title: str
) -> go.Figure:
    """Each period's readings, [problem, cosine and sine], coloured by where on the circle each value belongs."""
    periods = list(planes)[:_MOST_CIRCLES]
    rows, columns, cells = laid_out(len(periods))
    figure = panels(
        rows, columns, map(names.__getitem__, periods), horizontal_spacing=0.03, vertical_spacing=0.14 / rows
    )
    ring = np.linspace(0, 2 * np.pi, 100)
    for at, period in zip(cells, periods, strict=True):
        points = planes[period]
        if points.shape[1] == 1:  # Period 2 is a line. The dots are spread off it, so that they can be seen.
            points = np.column_stack([points, np.linspace(-0.2, 0.2, len(points))])
        line = {"color": "#DDDDDD", "width": 1}
        figure.add_scatter(x=np.cos(ring), y=np.sin(ring), mode="lines", line=line, hoverinfo="skip", **at)
        colours = {"color": (values / period).round(9) % 1, "colorscale": "Phase", "cmin": 0, "cmax": 1}
        marker, hover = {"size": 5, "opacity": 0.8, **colours}, "%{customdata}<extra></extra>"
        x, y = points.T
        figure.add_scatter(x=x, y=y, mode="markers", marker=marker, customdata=values, hovertemplate=hover, **at)
        marks = _marks(period) if names[period].startswith("period") else np.zeros(1)
        angles = 2 * np.pi * marks / period
        text = [f"{mark:.4g}" for mark in marks]
        figure.add_scatter(
            x=1.5 * np.cos(angles), y=1.5 * np.sin(angles), mode="text", text=text, hoverinfo="skip", **at
        )
        figure.update_yaxes(scaleanchor=figure.data[-1].xaxis, **at)
    frame = {"range": [-1.75, 1.75], "visible": False, "constrain": "domain"}
    figure.update_xaxes(frame).update_yaxes(frame)
    return styled(figure.update_layout(showlegend=False), title, 130 + 270 * rows)


def _marks(period: float) -> np.ndarray:
    """The remainders to write round a circle: all of them if they are few, and otherwise its quarters."""
    for count in range(2, _MOST_LABELS + 1):
        if abs(count / period - round(count / period)) < 1e-6 and count >= period:
            return np.arange(count)
    return np.arange(4) * period / 4


def _panels(titles: Sequence[str]) -> go.Figure:
    figure = panels(1, len(titles), titles, shared_yaxes=True, horizontal_spacing=0.04)
    return figure.update_xaxes(title_text="layer", tickformat="d").update_layout(legend=_BELOW)


def _add_line(figure: go.Figure, panel: int, table: pd.DataFrame, value: str, name: str, colour: str) -> None:
    """One series over the layers, with its interval if it has one. Each name enters the legend once."""
    table, name = table.sort_values("layer"), literal(name)
    figure.add_scatter(
        x=table["layer"],
        y=table[value],
        name=name,
        legendgroup=name,
        showlegend=all(trace.name != name for trace in figure.data),
        mode="lines+markers",
        line={"color": colour, "dash": "dot" if colour == CONTROL else "solid"},
        marker_size=5,
        error_y=error_bars(table, value, thickness=1, width=0),
        hovertemplate="layer %{x}: %{y:.3g}",
        row=1,
        col=panel,
    )
    if len(table) and np.ptp(table["layer"].to_numpy()) <= 8:
        figure.update_xaxes(dtick=1, col=panel)


def _add_periods(figure: go.Figure, panel: int, table: pd.DataFrame, value: str, periods: Sequence[float]) -> None:
    for place, (period, colour) in enumerate(zip(periods, cycle(COLOURS))):
        if len(own := table[table["period"] == period]):
            _add_line(figure, panel, own, value, wave_names(own)[period], colour)
            if place >= len(COLOURS):  # The colours have come round again.
                figure.data[-1].line.dash = "dash"


def fit_by_layer(tables: Mapping[str, pd.DataFrame], *, title: str) -> go.Figure:
    """A panel for each quantity. An R² below 0 says only that nothing is read, so it is drawn at 0."""
    figure, periods = _panels(list(tables)), sorted(next(iter(tables.values()))["period"].unique())
    for panel, table in enumerate(tables.values(), 1):
        shown = table.filter(["layer", "period", "frequency"]).join(
            table[["r2", "token_r2", "control_r2"]].clip(lower=0)
        )
        _add_line(figure, panel, shown.groupby("layer", as_index=False).max(), "control_r2", "scrambled order", CONTROL)
        _add_periods(figure, panel, shown, "r2", periods)
        for period, colour in zip(periods, cycle(COLOURS)):
            if (own := shown[shown["period"] == period])["token_r2"].max() > _VISIBLE:
                _add_line(figure, panel, own, "token_r2", f"{wave_names(own)[period]}, tokens alone", colour)
                figure.data[-1].update(mode="lines", line={"dash": "dot", "width": 1})
    figure.update_yaxes(range=[-0.04, 1.04]).update_yaxes(title_text="held-out R², from 0", col=1)
    return styled(figure, title, 460)


def effects_by_layer(table: pd.DataFrame, draws: pd.DataFrame, intact: float, *, title: str) -> go.Figure:
    """Fit, turning and removal side by side, with every draw of the controls as a grey mark."""
    figure = _panels(["read: best R²", "turned: moved by the shift", "removed: still right"])
    for place, (quantity, own) in enumerate(table.assign(r2=table["r2"].clip(lower=0)).groupby("quantity", sort=False)):
        for panel, value in enumerate(("r2", "moved", "accuracy"), 1):
            _add_line(figure, panel, own, value, f"{quantity} (decoy)" if place else quantity, COLOURS[place])
    if len(draws):
        drawn = draws[draws["control"] != "real"]
        turned, marker = drawn["shift"].notna(), {"color": "#555555", "size": 7, "symbol": "x-thin-open"}
        for panel, own, value in ((2, drawn[turned], "moved"), (3, drawn[~turned], "accuracy")):
            dots = go.Scatter(x=own["layer"], y=own[value], mode="markers", marker=marker, name="random controls")
            figure.add_trace(dots.update(legendgroup="controls", showlegend=panel == 2), row=1, col=panel)
    figure.add_hline(intact, line={"color": CONTROL, "dash": "dot", "width": 1}, row=1, col=3)
    figure.update_yaxes(range=[-0.04, 1.04], tickformat=".0%")
    return styled(figure, title, 460)


def periods_by_layer(table: pd.DataFrame, *, title: str) -> go.Figure:
    figure = _panels(["read: R²", "followed by the logits", f"change at its own {axis_name(table)}"])
    shown, periods = table.assign(r2=table["r2"].clip(lower=0)), sorted(table["period"].unique())
    for panel, value in enumerate(("r2", "followed", "own_share"), 1):
        _add_periods(figure, panel, shown, value, periods)
    return styled(figure.update_yaxes(tickformat=".0%"), title, 460)


def agreement(table: pd.DataFrame, *, title: str) -> go.Figure:
    figure, periods = _panels(["overlap with the lens's plane", "logits in phase"]), sorted(table["period"].unique())
    _add_line(figure, 1, table.groupby("layer", as_index=False).mean(), "control_overlap", "shuffled numbers", CONTROL)
    for panel, value in enumerate(("overlap", "in_phase"), 1):
        _add_periods(figure, panel, table, value, periods)
    return styled(figure, title, 460)


def writers(table: pd.DataFrame, *, title: str) -> go.Figure:
    """Layers by period, for attention and for the MLPs. The embedding is shown only if it writes anything."""
    has_share = table.groupby("site")["share"].transform(lambda shares: shares.abs().max() > 0.01)
    shown = table[(table["site"] != "embed") | has_share].sort_values("period", kind="stable")
    wave = axis_name(table)
    shown = shown.assign(site=shown["site"].map(SITE_NAMES), **{wave: shown[wave].map("{:.4g}".format)})
    return heatmaps(shown, "layer", wave, "share", facet="site", signed=True, title=title)


def scan(table: pd.DataFrame, *, title: str) -> go.Figure:
    """Each candidate period's R² on unseen values, with those that were found marked."""
    found, wave, figure = table[table["found"]], axis_name(table), go.Figure()
    hover = f"{wave} %{{x:.4g}}: %{{y:.2f}}<extra></extra>"
    figure.add_scatter(x=table[wave], y=table["r2"], mode="lines", line_width=1, hovertemplate=hover)
    text = found[wave].map("{:.4g}".format)
    figure.add_scatter(x=found[wave], y=found["r2"], mode="markers+text", text=text, textposition="top center")
    figure.update_xaxes(title=wave)
    if wave == "period":
        figure.update_xaxes(type="log", tickvals=[2, 3, 5, 10, 20, 50, 100, 200, 500, 1000])
    return styled(figure.update_yaxes(title="R² on unseen values").update_layout(showlegend=False), title)
