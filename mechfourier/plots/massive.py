"""Figures of massive activations and high-norm patches."""

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go

from mechfourier.plots.charts import lines
from mechfourier.plots.theme import COLOURS, CONTROL, SEQUENTIAL, panels, styled


def sizes_by_layer(layers: pd.DataFrame, *, title: str) -> go.Figure:
    """Each layer's `largest` and `median` magnitude, and the `limit` above which a value is massive."""
    names = {"largest": "largest value", "median": "median value", "limit": "massive above this"}
    figure = lines(layers, "layer", names, "magnitude", labels={"layer": "after layer"}, log_y=True, title=title)
    figure.update_traces(mode="lines", line={"dash": "dash", "color": CONTROL}, selector={"name": names["limit"]})
    figure.update_traces(
        customdata=layers[["dim", "position"]],
        hovertemplate="%{y:,.4g} in dimension %{customdata[0]} at position %{customdata[1]}<extra></extra>",
        selector={"name": names["largest"]},
    )
    return figure.update_yaxes(dtick=1)


def kurtosis_by_layer(layers: pd.DataFrame, *, has_massive: bool) -> go.Figure:
    names = {"kurtosis": "all tokens"}
    if has_massive:
        names["kurtosis_without"] = "without the massive tokens"
    labels, title = {"layer": "after layer", "value": "kurtosis"}, "Kurtosis of the dimensions' sizes (1 is even)"
    figure = lines(layers, "layer", names, "value", labels=labels, log_y=True, title=title)
    return figure.update_yaxes(tickvals=[step * 10**power for power in range(5) for step in (1, 2, 5)])


def patches_on_images(
    pictures: np.ndarray, ratios: np.ndarray, examples: list[int], limit: float, *, title: str
) -> go.Figure:
    """Images with a box around each patch above `limit`, and under each image all its patches' ratios."""
    titles = [f"image {example}" for example in examples]
    figure = panels(2, len(pictures), titles, horizontal_spacing=0.01, vertical_spacing=0.03)
    height, width = np.divide(pictures.shape[1:3], ratios.shape[1:])
    hover = "row %{y}, column %{x}: %{z:.2f} times the median<extra></extra>"
    for place, (picture, own) in enumerate(zip(pictures, ratios, strict=True), 1):
        image = px.imshow(picture, binary_string=True).data[0]
        figure.add_trace(image.update(hovertemplate=None, hoverinfo="skip"), row=1, col=place)
        corners = np.argwhere(own > limit)
        # One trace draws all the boxes, with a gap after each.
        down = (corners[:, :1] + [0, 0, 1, 1, 0, np.nan]) * height - 0.5
        across = (corners[:, 1:] + [0, 1, 1, 0, 0, np.nan]) * width - 0.5
        boxes = go.Scatter(x=across.ravel(), y=down.ravel(), mode="lines", line_color=COLOURS[1], hoverinfo="skip")
        figure.add_trace(boxes, row=1, col=place)
        figure.add_trace(go.Heatmap(z=own, coloraxis="coloraxis", hovertemplate=hover), row=2, col=place)
        for row, (tall, wide) in ((1, picture.shape[:2]), (2, own.shape)):
            anchor = figure.get_subplot(row, place).yaxis.anchor
            figure.update_xaxes(range=[-0.5, wide - 0.5], row=row, col=place)
            figure.update_yaxes(range=[tall - 0.5, -0.5], scaleanchor=anchor, row=row, col=place)
    figure.update_xaxes(visible=False, constrain="domain").update_yaxes(visible=False, constrain="domain")
    bar = {"title": {"text": "norm over the median", "side": "right"}, "thickness": 14}
    colours = {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": max(limit, float(ratios.max())), "colorbar": bar}
    figure.update_layout(coloraxis=colours, showlegend=False)
    return styled(figure, title, 460)
