"""Charts along the numbers themselves."""

from itertools import cycle, product

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.spectra import wave_names
from mechfourier.plots.theme import COLOURS, CONTROL, SITE_NAMES, add_slider, panels, styled

_HOVER = "number %{x}: %{y:.3g}"


def _mark(figure: go.Figure, number: int | None) -> None:
    if number is not None:
        figure.add_vline(number, line={"color": "#444444", "dash": "dot", "width": 1})


def logits_by_layer(table: pd.DataFrame, answer: int | None, *, title: str) -> go.Figure:
    """Each site's logits less their mean, with a slider over the layers."""
    sites = list(table["site"].unique())
    titles = [SITE_NAMES[site] for site in sites]
    figure = panels(len(sites), 1, titles, shared_xaxes=True, vertical_spacing=0.08)
    groups = []
    for (layer, site), part in table.groupby(["layer", "site"]):
        row = sites.index(site)
        line = go.Scatter(
            x=part["number"], y=part["logit"] - part["logit"].mean(), hovertemplate=_HOVER, name=titles[row]
        )
        figure.add_trace(line.update(mode="lines", line={"color": COLOURS[row], "width": 1}), row=row + 1, col=1)
        groups.append(layer)
    _mark(figure, answer)
    figure.update_xaxes(title_text="number", row=len(sites)).update_yaxes(title_text="logit less mean")
    figure.update_layout(showlegend=False)
    return add_slider(styled(figure, title[-100:], 620), groups, "layer")


def wave_sum(table: pd.DataFrame, waves: np.ndarray, start: int, marked: int, *, title: str) -> go.Figure:
    """The low waves, the high ones near the marked number, and their sum with a slider over how many are added."""
    titles = ["low frequencies", f"high frequencies, near {marked}", "sum of the top waves"]
    figure = panels(3, 1, titles, vertical_spacing=0.11)
    numbers, names = np.arange(waves.shape[1]) + start, wave_names(table)
    for row, (band, legend) in enumerate((("low", "legend"), ("high", "legend2")), 1):
        for place, colour in zip(np.flatnonzero(table["band"] == band), cycle(COLOURS)):
            name = names[table["period"].iloc[place]]
            line = go.Scatter(x=numbers, y=waves[place], name=name, legend=legend, hovertemplate=_HOVER)
            figure.add_trace(line.update(mode="lines", line={"color": colour, "width": 1.5}), row=row, col=1)
    groups: list[int | None] = [None] * len(figure.data)
    for count, total in enumerate(waves.cumsum(0), 1):
        top = int(total.argmax())
        figure.add_scatter(x=numbers, y=total, mode="lines", line={"color": "#222222", "width": 1}, row=3, col=1)
        figure.add_scatter(
            x=[numbers[top]], y=[total[top]], text=[str(numbers[top])], mode="markers+text", row=3, col=1
        )
        figure.data[-1].update(textposition="middle right", marker={"color": COLOURS[1], "size": 8}, cliponaxis=False)
        groups += [count, count]
    figure.update_traces(showlegend=False, hovertemplate=_HOVER + "<extra></extra>", row=3)
    _mark(figure, marked)
    figure.update_xaxes(range=[marked - 15, marked + 15], row=2).update_xaxes(title_text="number", row=3)
    figure.update_yaxes(title_text="logit").update_layout(legend2={"y": 0.63, "yanchor": "top"})
    return add_slider(styled(figure, title[-100:], 720), groups, "waves added:")


def cluster_map(table: pd.DataFrame, *, title: str) -> go.Figure:
    """One scatter three times: by magnitude, by last digit, and by cluster."""
    titles = ["magnitude", "last digit 0 or 5", "k-means cluster"]
    figure = panels(1, 3, titles, horizontal_spacing=0.02)

    def add_dots(panel: int, part: pd.DataFrame, name: str = "", **marker: object) -> None:
        figure.add_scatter(
            x=part["x"],
            y=part["y"],
            customdata=part[["number", "cluster"]],
            name=name,
            showlegend=bool(name),
            mode="markers",
            marker={"size": 5, **marker},
            hovertemplate="number %{customdata[0]}, cluster %{customdata[1]}<extra></extra>",
            row=1,
            col=panel,
        )

    bar = {"orientation": "h", "len": 0.3, "x": 0.16, "y": -0.2, "thickness": 10}
    add_dots(1, table, color=table["number"], colorscale="Cividis", colorbar=bar)
    last_digit = table["number"] % 10
    add_dots(2, table[last_digit % 5 != 0], "others", color=CONTROL)
    add_dots(2, table[last_digit == 5], "ends in 5", color=COLOURS[0])
    add_dots(2, table[last_digit == 0], "ends in 0", color=COLOURS[1])
    looks = cycle(product(["circle", "diamond", "square"], COLOURS))
    for (_, part), (symbol, colour) in zip(table.groupby("cluster"), looks, strict=False):
        add_dots(3, part, color=colour, symbol=symbol)
    frame = {"showticklabels": False, "ticks": "", "showgrid": False, "zeroline": False, "mirror": True}
    figure.update_xaxes(frame).update_yaxes(frame)
    return styled(
        figure.update_layout(legend={"orientation": "h", "x": 0.34, "xanchor": "left", "y": -0.05}), title, 460
    )
