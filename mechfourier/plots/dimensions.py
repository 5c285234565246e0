"""Charts along a model's hidden dimensions."""

import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.charts import chart
from mechfourier.plots.grids import heatmaps
from mechfourier.plots.theme import COLOURS, CONTROL


def damage_bars(table: pd.DataFrame, threshold: float, *, title: str) -> go.Figure:
    """Each measured dimension's damage: outliers, other candidates, then the random controls."""
    measured = table.dropna(subset="damage").sort_values("role", kind="stable")
    kinds = (
        measured["role"]
        .map({"candidate": "other candidate", "control": "random control"})
        .mask(measured["outlier"], "outlier")
    )
    labels = {"dim": "dimension", "damage": "rise in loss"}
    figure = chart("bar", measured.assign(kind=kinds), "dim", "damage", color="kind", labels=labels, title=title)
    for name, colour in (("outlier", COLOURS[1]), ("other candidate", COLOURS[0]), ("random control", CONTROL)):
        figure.update_traces(marker_color=colour, selector={"name": name})
    figure.add_hline(
        threshold, line={"dash": "dot", "width": 1}, annotation_text="threshold", annotation_position="top right"
    )
    return figure.update_traces(offsetgroup=0).update_layout(barmode="overlay")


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
