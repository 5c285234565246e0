"""Charts along a model's hidden dimensions."""

import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.charts import chart
from mechfourier.plots.grids import heatmaps
from mechfourier.plots.theme import COLOURS, CONTROL

_KINDS = {"outlier": COLOURS[1], "undecided": COLOURS[4], "not an outlier": COLOURS[0], "random dimension": CONTROL}


def damage_bars(table: pd.DataFrame, threshold: float, *, title: str) -> go.Figure:
    """Each measured dimension's damage by its `verdict`, and then the random controls, whose range lies behind all."""
    measured = table.dropna(subset="damage").sort_values("role", kind="stable")
    is_control = measured["role"] == "control"
    kinds = measured["verdict"].replace("not one", "not an outlier").mask(is_control, "random dimension")
    labels = {"dim": "dimension"}
    figure = chart("bar", measured.assign(kind=kinds), "dim", "damage", color="kind", labels=labels, title=title)
    for name, colour in _KINDS.items():
        figure.update_traces(marker_color=colour, selector={"name": name})
    chance = measured["damage"][is_control]
    figure.add_hrect(chance.min(), chance.max(), fillcolor=CONTROL, opacity=0.25, line_width=0, layer="below")
    figure.add_hline(
        threshold, line={"dash": "dot", "width": 1}, annotation_text="threshold", annotation_position="top right"
    )
    return figure.update_traces(offsetgroup=0).update_layout(barmode="overlay")


def lines_over_draws(
    table: pd.DataFrame,
    value: str,
    *,
    title: str,
    label: str | None = None,
    facet: str | None = None,
    percent: bool = False,
) -> go.Figure:
    """`value` by `layer`: a line for each `dim`, in front of a thin grey one for each that is marked `random`."""
    table = table.sort_values("random", ascending=False, kind="stable")
    table = table.assign(line=table["dim"].astype(str), dim=table["dim"].astype(str).mask(table["random"], "random"))
    labels = {value: label or value, "line": "which"}
    figure = chart(
        "line",
        table,
        "layer",
        value,
        color="dim",
        facet=facet,
        labels=labels,
        percent=percent,
        title=title,
        line_group="line",
    )
    thin = {"color": CONTROL, "width": 1, "dash": "solid"}
    figure.update_traces(mode="lines", line=thin, opacity=0.5, selector={"name": "random"})
    return figure.update_layout(legend_traceorder="reversed")


def weight_map(table: pd.DataFrame, named: list[int], *, title: str) -> go.Figure:
    """Gain and bias by layer and dimension, in standard deviations, with some dimensions named."""
    long = table.melt(["layer", "dim"], ["gain_sigmas", "bias_sigmas"], var_name="weight", value_name="sigmas")
    long["weight"] = long["weight"].str.removesuffix("_sigmas")
    labels = {"dim": "dimension", "sigmas": "standard deviations from the layer's mean"}
    figure = heatmaps(long, "dim", "layer", "sigmas", facet="weight", signed=True, labels=labels, title=title)
    # One column in a thousand is too thin to see, so the far-out weights are drawn again as dots.
    for row, weight in enumerate(("gain", "bias"), 1):
        part = long[(long["sigmas"].abs() > 3) & (long["weight"] == weight)]
        dots = {
            "color": part["sigmas"],
            "coloraxis": "coloraxis",
            "size": 7,
            "line": {"color": "#444444", "width": 0.5},
        }
        figure.add_scatter(
            x=part["dim"], y=part["layer"], mode="markers", marker=dots, hoverinfo="skip", row=row, col=1
        )
    if named:
        figure.update_xaxes(tickvals=sorted({0, *named, int(table["dim"].max())}), tickangle=-60)
    return figure.update_layout(showlegend=False).update_xaxes(range=[-3, table["dim"].max() + 3])
