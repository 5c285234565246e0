"""A circuit as one diagram: a lane for each route, from the operands on the left to the answer on the right."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.theme import COLOURS, styled

_HEADINGS = "operands", "heads", "neurons", "answer"
_LEFT, _RIGHT = (0, 23, 55, 92), (13, 43, 82, 100)  # Of each column's boxes, in hundredths of the width.
_ROW, _BOX, _HEADING, _WIDEST, _PORT = 46, 38, 36, 23, 12  # In pixels.
_FAINTEST = 0.04


def layers_of(units: pd.DataFrame) -> str:
    first, last = units["layer"].min(), units["layer"].max()
    return f"layer {first}" if first == last else f"layers {first}–{last}"


def routes(wholes: pd.DataFrame, nodes: pd.DataFrame, edges: pd.DataFrame) -> go.Figure:
    """Faint or unclear edges are left out, and so are the nodes that have no others."""
    figure, top = go.Figure(), 0.0
    edges = edges[(edges["recovery"] >= _FAINTEST) & (edges["recovery_low"] > 0)]
    for name, left, right in zip(_HEADINGS, _LEFT, _RIGHT, strict=True):
        figure.add_annotation(x=(left + right) / 2, y=-10, text=name, font_color="#777777")
    for whole, colour in zip(wholes.itertuples(), COLOURS, strict=False):
        heading = f"<b>The {whole.route}</b>: {whole.recovery:.0%} of the effect takes this route"
        figure.add_annotation(x=0, y=top + _HEADING * 0.6, text=heading, xanchor="left", font_color=colour)
        own_nodes, own_edges = (own[own["route"] == whole.route] for own in (nodes, edges))
        top = _lane(figure, own_nodes, own_edges, top + _HEADING, colour)
    figure.update_annotations(showarrow=False).update_layout(showlegend=False, margin={"l": 0, "r": 0, "t": 50, "b": 0})
    figure.update_xaxes(visible=False, fixedrange=True, range=[-0.5, 100.5])
    figure.update_yaxes(visible=False, fixedrange=True, range=[top, -22])
    return styled(figure, "How far each patch moves the answer to another sum's", int(top) + 72)


def _lane(figure: go.Figure, nodes: pd.DataFrame, edges: pd.DataFrame, top: float, colour: str) -> float:
    """Draw one route under `top`, and return where it ends."""
    fetching, feeding, writing = (edges[edges["step"] == step] for step in range(3))
    fetching = fetching.sort_values(["start", "recovery"], ascending=[True, False])  # So that few edges cross.
    ends = (
        fetching["start"],
        [*fetching["end"], *feeding["start"]],
        [*writing["start"], *feeding["end"]],
        writing["end"],
    )
    columns = [list(dict.fromkeys(own)) for own in ends]
    height, places = _ROW * max(map(len, columns)), {}
    for step, names in enumerate(columns):
        for row, name in enumerate(names):
            y = places[name] = top + height / 2 + _ROW * (row - (len(names) - 1) / 2)
            box = {"x0": _LEFT[step], "x1": _RIGHT[step], "y0": y - _BOX / 2, "y1": y + _BOX / 2}
            figure.add_shape(type="rect", **box, fillcolor=colour, opacity=0.13, line_width=0)
            text = _label(name, nodes[nodes["node"] == name])
            figure.add_annotation(x=(_LEFT[step] + _RIGHT[step]) / 2, y=y, text=text, font_size=12)

    # The edges that meet at a box lie side by side, in the order of their other ends.
    edges = edges.assign(width=_WIDEST * edges["recovery"].clip(upper=1))
    for side, other in (("start", "end"), ("end", "start")):
        edges = edges.sort_values(other, key=lambda names: names.map(places))
        has_label = (edges["step"] == 2) == (side == "start")
        ports = (room := edges["width"].clip(lower=_PORT * has_label)).groupby(edges[side])
        edges[f"{side}_y"] = edges[side].map(places) + ports.cumsum() - (room + ports.transform("sum")) / 2
    along = np.linspace(0, 1, 41)
    for edge in edges.itertuples():
        x = _RIGHT[edge.step] + (_LEFT[edge.step + 1] - _RIGHT[edge.step]) * along
        y = edge.start_y + (edge.end_y - edge.start_y) * (1 - np.cos(np.pi * along)) / 2
        outline = {"x": np.r_[x, x[::-1]], "y": np.r_[y - edge.width / 2, y[::-1] + edge.width / 2]}
        told = f"{edge.start} → {edge.end}: {edge.recovery:.0%} ({edge.recovery_low:.0%} to {edge.recovery_high:.0%})"
        figure.add_scatter(
            **outline, mode="none", fill="toself", fillcolor=colour, opacity=0.33, hoverinfo="text", text=told
        )
        at, anchor = (0, "left") if edge.step == 2 else (-1, "right")
        figure.add_annotation(x=x[at], y=y[at], text=f"{edge.recovery:.0%}", xanchor=anchor, font_size=11)
    return top + height


def _label(name: str, units: pd.DataFrame) -> str:
    if units.empty:
        return name.replace(" digit", "<br>digit")
    detail = f"{len(units):,} in {layers_of(units)}"
    if len(units) == 1:
        detail = f"{units['site'].iloc[0]} {units['layer'].iloc[0]}.{units['unit'].iloc[0]}"
    return f"<b>{name}</b>" + f"<br><span style='font-size:11px'>{detail}</span>" * (detail != name)
