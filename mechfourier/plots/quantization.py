"""Where in a model rounding does its damage."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.theme import COLOURS, SEQUENTIAL, literal, styled

_DECADES = [-4, -3, -2, -1, 0]


def layer_map(table: pd.DataFrame) -> go.Figure:
    """Each linear layer's share of the `screen`, by block and by its place in the block, with the `spared` ringed."""
    places = [literal(_within_block(name, layer)) for name, layer in zip(table["module"], table["layer"], strict=True)]
    table = table.assign(place=places)
    figure = go.Figure()
    figure.add_heatmap(
        x=table["layer"],
        y=table["place"],
        z=np.log10(table["screen"].clip(lower=10.0 ** _DECADES[0])),
        zmin=_DECADES[0],
        zmax=_DECADES[-1],
        customdata=table["screen"],
        colorscale=SEQUENTIAL,
        colorbar={"tickvals": _DECADES, "ticktext": [f"{100 * 10.0**power:g}%" for power in _DECADES]},
        xgap=1,
        ygap=1,
        hovertemplate="layer %{x}, %{y}: %{customdata:.2%}<extra></extra>",
    )
    spared = table[table["spared"]]
    ring = {"symbol": "circle-open", "size": 13, "color": COLOURS[4], "line": {"width": 3}}
    figure.add_scatter(
        x=spared["layer"],
        y=spared["place"],
        mode="markers",
        marker=ring,
        name="given more bits",
        showlegend=True,
        hoverinfo="skip",
    )
    figure.update_xaxes(title_text="layer", showgrid=False, zeroline=False, dtick=1 + table["layer"].max() // 16)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False)
    figure.update_layout(legend={"orientation": "h", "y": 1, "yanchor": "bottom"})
    height = min(180 + 36 * table["place"].nunique(), 1600)
    return styled(figure, "Each linear layer's share of the damage, as one backward pass estimates it", height)


def _within_block(name: str, layer: int) -> str:
    return name.split(f".{layer}.", 1)[-1]
