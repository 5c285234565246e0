"""One look for every figure. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#B8A800"]
CONTROL = "#999999"
SEQUENTIAL = [[0, "#FFFFFF"], [0.25, "#BFDCEF"], [0.55, "#3B8FC4"], [1, "#08244A"]]
DIVERGING = [[0, "#7A3300"], [0.25, "#E8944A"], [0.5, "#FFFFFF"], [0.75, "#5AA4D1"], [1, "#08305C"]]
SITE_NAMES = {"embed": "embedding", "attn": "attention", "mlp": "MLP", "resid": "residual stream"}

_AXIS = {"gridcolor": "#ECECEC", "zerolinecolor": "#BBBBBB", "linecolor": "#444444", "ticks": "outside"}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": "#222222"},
        "title": {"x": 0.02, "font": {"size": 16}},
        "colorway": COLOURS,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _AXIS | {"automargin": True, "showline": True, "title": {"standoff": 8}},
        "yaxis": _AXIS | {"automargin": True, "showline": True, "title": {"standoff": 8}},
        "margin": {"l": 70, "r": 30, "t": 80, "b": 55},
        "hovermode": "closest",
    }
)


def literal(text: Any) -> Any:
    """A string that plotly shows as it is, and never as markup, mathematics or a hover template."""
    if not isinstance(text, str):
        return text
    return escape(text, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def axis_names(columns: Iterable[str], labels: Mapping[str, str] | None) -> dict[str, str]:
    """What each column is called in a figure: its label, or else its name in words."""
    return {name: name.replace("_", " ") for name in columns} | {"damage": "rise in loss", **(labels or {})}


def panels(rows: int, columns: int, titles: Iterable[str] = (), **layout: Any) -> go.Figure:
    """A figure with a grid of panels. `layout` goes to `make_subplots`."""
    figure = make_subplots(rows, columns, subplot_titles=[literal(title) for title in titles], **layout)
    return figure.update_annotations(font_size=13)


def laid_out(count: int, most_in_a_row: int = 3) -> tuple[int, int, list[dict[str, int]]]:
    """The rows and columns that some panels take, and each one's `row` and `col`."""
    columns = min(count, most_in_a_row)
    cells = [{"row": place // columns + 1, "col": place % columns + 1} for place in range(count)]
    return cells[-1]["row"], columns, cells


def error_bars(table: pd.DataFrame, value: str, **style: float) -> dict[str, Any] | None:
    """The interval from `{value}_low` to `{value}_high`, if the table has one."""
    if f"{value}_low" not in table:
        return None
    return {"array": table[f"{value}_high"] - table[value], "arrayminus": table[value] - table[f"{value}_low"], **style}


def colour_bar(name: str) -> dict[str, Any]:
    return {"title": {"text": name, "side": "right"}, "thickness": 14}


def styled(figure: go.Figure, title: str, height: int = 420) -> go.Figure:
    return figure.update_layout(template=TEMPLATE, title_text=literal(title), height=height)


def add_slider(figure: go.Figure, groups: list[Any], name: str) -> go.Figure:
    """Show one group of traces at a time. `groups` gives each trace's, and None for those always shown."""
    labels = [group for group in dict.fromkeys(groups) if group is not None]
    start = labels[-1]
    for trace, group in zip(figure.data, groups, strict=True):
        trace.visible = group in (start, None)
    steps = []
    for label in labels:
        visible = [group in (label, None) for group in groups]
        steps.append({"label": literal(str(label)), "method": "restyle", "args": [{"visible": visible}]})
    slider = {"steps": steps, "active": labels.index(start), "currentvalue": {"prefix": f"{name} "}, "pad": {"t": 50}}
    return figure.update_layout(sliders=[slider], height=figure.layout.height + 90)
