"""General charts of tidy tables."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go

from mechfourier.plots.grids import attention_maps, heatmaps
from mechfourier.plots.theme import COLOURS, CONTROL, TEMPLATE, axis_names, laid_out, literal, styled

__all__ = [
    "attention_maps",
    "chart",
    "error_histogram",
    "heatmaps",
    "histogram",
    "lines",
    "neuron_bars",
    "series",
]

_INTACT = "#444444"
_NAMED_LEGENDS = ("removed", "method", "dim", "modulus")
_DEFAULTS: dict[str, dict[str, object]] = {
    "line": {"markers": True, "render_mode": "svg"},
    "bar": {"barmode": "group"},
    "scatter": {"render_mode": "svg"},
}


def chart(
    kind: str,
    table: pd.DataFrame,
    x: str,
    y: str,
    *,
    title: str,
    color: str | None = None,
    facet: str | None = None,
    labels: Mapping[str, str] | None = None,
    percent: bool = False,
    shared_y: bool = True,
    **options: Any,
) -> go.Figure:
    """A "line", "bar" or "scatter" chart.

    Columns `{y}_low` and `{y}_high` become error bars, and series whose name starts with "random" are grey.
    """
    table = table.map(literal) if len(table) else table.copy()
    categories = [color, facet, x] if kind == "bar" else [color, facet]
    table = table.astype({column: str for column in categories if column})
    hover = {y: ":.4g"}
    if f"{y}_low" in table:
        table = table.assign(_above=table[f"{y}_high"] - table[y], _below=table[y] - table[f"{y}_low"])
        options |= {"error_y": "_above", "error_y_minus": "_below"}
        hover |= {f"{y}_low": ":.4g", f"{y}_high": ":.4g"}
    if color:
        options["color_discrete_map"] = _colours(table[color].unique())
    count = max(table[facet].nunique(), 1) if facet else 1
    rows, columns, _ = laid_out(count, 2 if count == 4 else 3)
    figure = getattr(px, kind)(
        table,
        x=x,
        y=y,
        color=color,
        facet_col=facet,
        facet_col_wrap=columns if facet else 0,
        facet_col_spacing=0.03 if shared_y else 0.07,
        facet_row_spacing=0.25 / rows,
        labels=axis_names(table, labels),
        hover_data=hover | options.pop("hover_data", {}),
        template=TEMPLATE,
        **(_DEFAULTS[kind] | options),
    )
    figure.for_each_annotation(lambda note: note.update(text=note.text.split("=", 1)[-1]))
    figure.update_traces(error_y={"thickness": 1, "width": 2})
    figure.update_layout(legend_title_text=color if color in _NAMED_LEGENDS else "")
    if kind == "line":
        figure.update_traces(line_dash="dot", selector=lambda trace: trace.name.startswith("random"))
    if kind == "bar" or not pd.api.types.is_numeric_dtype(table[x]):
        figure.update_xaxes(type="category")
    elif pd.api.types.is_integer_dtype(table[x]) and len(table) and np.ptp(table[x].to_numpy()) <= 13:
        figure.update_xaxes(dtick=1)
    if percent:
        figure.update_yaxes(tickformat=".0%", rangemode="tozero")
    if not shared_y:
        figure.update_yaxes(matches=None, showticklabels=True)
    return styled(figure, title, 160 + 260 * rows)


def _colours(names: Iterable[str]) -> dict[str, str]:
    """The intact model has its own, so that a removal keeps its colour in a chart without it."""
    greys, others = cycle([CONTROL, "#CFCFCF"]), cycle(COLOURS)
    return {name: _INTACT if name == "none" else next(greys if name.startswith("random") else others) for name in names}


def series(table: pd.DataFrame, columns: Mapping[str, str], value: str) -> pd.DataFrame:
    """Several columns as one, named `value`, with their new names in `series` and their intervals kept."""
    parts, sides = [], ("low", "high") if any(f"{column}_low" in table for column in columns) else ()
    for column, name in columns.items():
        bounds = {f"{value}_{side}": table.get(f"{column}_{side}", np.nan) for side in sides}
        parts.append(table.assign(series=name, **{value: table[column]}, **bounds))
    return pd.concat(parts, ignore_index=True)


def lines(
    table: pd.DataFrame, x: str, columns: Mapping[str, str], value: str, *, kind: str = "line", **options: Any
) -> go.Figure:
    """A `chart` with a series for each of some columns, by its new name, on one axis called `value`."""
    return chart(kind, series(table, columns, value), x, value, color="series", **options)


def neuron_bars(table: pd.DataFrame, value: str, label: str, **options: Any) -> go.Figure:
    """A bar for each `layer` and `neuron`, in the table's order."""
    names = table["layer"].astype(str) + "." + table["neuron"].astype(str)
    options |= {"labels": {"name": "layer.neuron", value: label}, "category_orders": {"name": names.tolist()}}
    return chart("bar", table.assign(name=names), "name", value, barmode="relative", **options)


def histogram(table: pd.DataFrame, column: str, *, title: str) -> go.Figure:
    return styled(px.histogram(table[[column]], x=column, template=TEMPLATE), title).update_yaxes(title="examples")


def error_histogram(table: pd.DataFrame, *, title: str, tens: bool = True) -> go.Figure:
    """Counts of each whole-number `error`, with multiples of ten set apart if `tens`."""
    counts = table["error"].dropna().value_counts().sort_index()
    errors, figure = counts.index.to_numpy(), go.Figure()
    other = "off by another amount" if tens else "wrong"
    kinds = np.select([errors == 0, (errors % 10 == 0) & tens], ["right", "off by a multiple of 10"], other)
    for kind, colour in (("right", CONTROL), ("off by a multiple of 10", COLOURS[1]), (other, COLOURS[0])):
        part = counts[kinds == kind]
        outline = {"color": colour, "line": {"color": colour, "width": 1}}
        hover = "%{y} predictions are off by %{x}<extra></extra>"
        figure.add_bar(x=part.index, y=part.to_numpy(), name=kind, marker=outline, width=0.8, hovertemplate=hover)
    sizes = table["error"].abs()
    reach = max(5.0, 1.1 * float(sizes.quantile(0.98))) if len(counts) else 5.0
    unseen = {"with no number": sizes.isna().sum(), "farther off": (sizes > reach).sum()}
    if others := " and ".join(f"{count:,} {kind}" for kind, count in unseen.items() if count):
        title += f" (and {others})"
    figure.update_xaxes(title="prediction − answer", range=[-reach, reach]).update_yaxes(title="problems")
    return styled(figure.update_layout(barmode="overlay"), title)
