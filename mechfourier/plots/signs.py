"""Early signs of an outlier over the course of training."""

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from mechfourier.plots.theme import COLOURS, CONTROL, SEQUENTIAL, literal, panels, styled

_SIGNS = {"kurtosis": "kurtosis", "ratio": "largest / median"}
_LOSSES = {
    "loss": ("model", {"color": COLOURS[1]}),
    "unigram_loss": ("token frequencies", {"color": CONTROL, "dash": "dash"}),
}


def signs_over_time(signs: pd.DataFrame, losses: pd.DataFrame, x: str, *, rows: str | None = None) -> go.Figure:
    """Each layer's `kurtosis` and `ratio` along `x`, beside `loss` and `unigram_loss` unless those are empty.

    The column that `rows` names gives a row of panels to each of its values.
    """
    names = [None] if rows is None else signs[rows].unique().tolist()
    titles = list(_SIGNS.values()) if losses.empty else [*_SIGNS.values(), "loss on the texts"]
    figure = panels(
        len(names),
        len(titles),
        shared_xaxes=True,
        column_titles=titles,
        horizontal_spacing=0.06,
        vertical_spacing=0.12 / len(names),
    )
    depth = int(signs["layer"].max()) + 1
    shades = sample_colorscale(SEQUENTIAL, [0.25 + 0.75 * (layer + 1) / depth for layer in range(depth)])
    for row, name in enumerate(names, 1):
        own_signs, own_losses = (table if rows is None else table[table[rows] == name] for table in (signs, losses))
        for column, sign in enumerate(_SIGNS, 1):
            for layer, part in own_signs.groupby("layer"):
                line = _line(part, x, sign, f"layer {layer}", {"color": shades[layer]})
                line.update(customdata=part["dim"], hovertemplate="%{y:.3g}; the largest is dimension %{customdata}")
                figure.add_trace(line.update(showlegend=row == column == 1), row, column)
        if not own_losses.empty:
            for loss, (label, style) in _LOSSES.items():
                figure.add_trace(_line(own_losses, x, loss, label, style).update(showlegend=row == 1), row, 3)
        figure.update_yaxes(title_text=literal(name), row=row, col=1)
    for column in range(1, len(titles) + 1):
        figure.update_yaxes(matches=figure.get_subplot(1, column).xaxis.anchor, col=column)
    figure.update_xaxes(title_text=x, row=len(names))
    if not pd.api.types.is_numeric_dtype(signs[x]):
        figure.update_xaxes(type="category")
    return styled(figure, "Early signs", 200 + 180 * len(names))


def _line(table: pd.DataFrame, x: str, y: str, name: str, style: dict[str, str]) -> go.Scatter:
    return go.Scatter(
        x=table[x].map(literal),
        y=table[y],
        name=name,
        legendgroup=name,
        mode="lines+markers",
        line=style,
        marker_size=3,
    )
