"""General charts of tidy tables."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechfourier.plots.theme import COLOURS, CONTROL, DIVERGING, SEQUENTIAL, TEMPLATE, add_slider, literal, styled

_NAMED_LEGENDS = ("removed", "method", "dim", "modulus")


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
    for column in (color, facet, x if kind == "bar" else None):
        if column:
            table[column] = table[column].astype(str)
    hidden = {}
    if f"{y}_low" in table:
        table = table.assign(_above=table[f"{y}_high"] - table[y], _below=table[y] - table[f"{y}_low"])
        options |= {"error_y": "_above", "error_y_minus": "_below"}
        hidden = {f"{y}_low": ":.4g", f"{y}_high": ":.4g"}
    if color:
        greys, others = cycle([CONTROL, "#CFCFCF"]), cycle(COLOURS)
        names = table[color].unique()
        options["color_discrete_map"] = {name: next(greys if name.startswith("random") else others) for name in names}
    panels = table[facet].nunique() if facet else 1
    columns = 2 if panels == 4 else min(panels, 3)
    extra: dict[str, dict[str, Any]] = {
        "line": {"markers": True, "render_mode": "svg"},
        "bar": {"barmode": "group"},
        "scatter": {"render_mode": "svg"},
    }
    figure = getattr(px, kind)(
        table,
        x=x,
        y=y,
        color=color,
        facet_col=facet,
        facet_col_wrap=columns if facet else 0,
        facet_col_spacing=0.03 if shared_y else 0.07,
        facet_row_spacing=0.25 / max(1, -(-panels // max(columns, 1))),
        labels={name: name.replace("_", " ") for name in table} | dict(labels or {}),
        hover_data={y: ":.4g", **hidden, **options.pop("hover_data", {})},
        template=TEMPLATE,
        **(extra[kind] | options),
    )
    figure.for_each_annotation(lambda note: note.update(text=note.text.split("=", 1)[-1]))
    figure.update_traces(error_y={"thickness": 1, "width": 2}).update_layout(
        legend_title_text=color if color in _NAMED_LEGENDS else ""
    )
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
    return styled(figure, title, 160 + 260 * max(1, -(-panels // max(columns, 1))))


def series(table: pd.DataFrame, columns: Mapping[str, str], value: str) -> pd.DataFrame:
    """Several columns as one, named `value`, with their new names in `series` and their intervals kept."""
    parts = []
    for column, name in columns.items():
        bounds = {f"{value}_{side}": table.get(f"{column}_{side}", np.nan) for side in ("low", "high")}
        parts.append(table.assign(series=name, **{value: table[column]}, **bounds))
    return pd.concat(parts, ignore_index=True)


def histogram(table: pd.DataFrame, column: str, *, title: str) -> go.Figure:
    return styled(px.histogram(table[[column]], x=column, template=TEMPLATE), title).update_yaxes(title="examples")


def error_histogram(table: pd.DataFrame, *, title: str) -> go.Figure:
    """Counts of each whole-number `error`, with multiples of ten set apart."""
    counts = table["error"].dropna().value_counts().sort_index()
    errors, figure = counts.index.to_numpy(), go.Figure()
    kinds = np.select([errors == 0, errors % 10 == 0], ["right", "off by a multiple of 10"], "off by another amount")
    for kind, colour in (
        ("right", CONTROL),
        ("off by a multiple of 10", COLOURS[1]),
        ("off by another amount", COLOURS[0]),
    ):
        part = counts[kinds == kind]
        outline = {"color": colour, "line": {"color": colour, "width": 1}}
        hover = "%{y} predictions are off by %{x}<extra></extra>"
        figure.add_bar(x=part.index, y=part.to_numpy(), name=kind, marker=outline, width=0.8, hovertemplate=hover)
    if missing := int(table["error"].isna().sum()):
        title += f" (and {missing:,} with no number)"
    reach = max(5.0, 1.1 * float(table["error"].abs().quantile(0.98))) if len(counts) else 5.0
    figure.update_xaxes(title="prediction − answer", range=[-reach, reach]).update_yaxes(title="problems")
    return styled(figure.update_layout(barmode="overlay"), title)


def heatmaps(
    table: pd.DataFrame,
    x: str,
    y: str,
    value: str,
    *,
    title: str,
    facet: str | None = None,
    slider: str | None = None,
    signed: bool = False,
    log_from: float | None = None,
    columns: int = 1,
    labels: Mapping[str, str] | None = None,
) -> go.Figure:
    """Heat maps on one colour scale: a panel for each `facet`, and a slider over `slider`.

    With `log_from`, the colours are logarithmic from that value up.
    """
    table, names = table.map(literal), {name: name.replace("_", " ") for name in table} | dict(labels or {})
    panels = list(table[facet].unique()) if facet else [None]
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    titles = [str(panel) for panel in panels] if facet else None
    spacing = {"vertical_spacing": 0.2 / rows, "horizontal_spacing": 0.04}
    figure = make_subplots(rows, columns, shared_xaxes=True, shared_yaxes=True, subplot_titles=titles, **spacing)
    hover = f"{names[x]} %{{x}}, {names[y]} %{{y}}<br>{names[value]} %{{customdata:.3g}}<extra></extra>"
    groups = []
    for step, part in table.groupby(slider, sort=False) if slider else [(None, table)]:
        for place, panel in enumerate(panels):
            cells = part[part[facet] == panel] if facet else part
            grid = cells.pivot(index=y, columns=x, values=value).reindex(
                index=cells[y].unique(), columns=cells[x].unique()
            )
            heat = go.Heatmap(
                z=grid.to_numpy(float), x=grid.columns, y=grid.index, coloraxis="coloraxis", hovertemplate=hover
            )
            heat.update(customdata=heat.z, z=heat.z if log_from is None else np.log10(np.maximum(heat.z, log_from)))
            figure.add_trace(heat, row=place // columns + 1, col=place % columns + 1)
            groups.append(step)
    top = float(table[value].abs().max()) or 1.0
    scale = {"colorscale": DIVERGING if signed else SEQUENTIAL, "cmin": -top if signed else 0, "cmax": top}
    figure.update_layout(
        coloraxis=scale | {"colorbar": {"title": {"text": names[value], "side": "right"}, "thickness": 14}}
    )
    if log_from is not None:
        low, high = np.log10([log_from, max(top, 10 * log_from)])
        decades = np.arange(np.ceil(low), high + 1e-9)
        ticks = {"tickvals": decades, "ticktext": [f"{10**decade:g}" for decade in decades]}
        figure.update_coloraxes(cmin=low, cmax=high, colorbar=ticks)
    for update, name, edge in ((figure.update_xaxes, x, {"row": rows}), (figure.update_yaxes, y, {"col": 1})):
        is_whole = pd.api.types.is_integer_dtype(table[name])
        update(showgrid=False, zeroline=False, type="linear" if is_whole else "category")
        update(title_text=names[name], **edge)
        if is_whole and table[name].nunique() <= 6:
            update(dtick=1)
    figure.update_annotations(font_size=13)
    styled(figure, title, 150 + rows * int(np.clip(16 * table[y].nunique(), 150, 300)))
    return add_slider(figure, groups, names[slider]) if slider else figure


def attention_maps(patterns: np.ndarray, tokens: list[str], names: list[str], *, title: str) -> go.Figure:
    """[condition, head, query, key] as a grid, with each head's conditions one above the other."""
    conditions, heads = patterns.shape[:2]
    columns = min(heads, 6)
    rows = conditions * -(-heads // columns)
    cells = [(row % conditions, row // conditions * columns + col) for row in range(rows) for col in range(columns)]
    titles = [literal(f"head {head}, {names[condition]}") if head < heads else "" for condition, head in cells]
    figure = make_subplots(rows, columns, subplot_titles=titles, horizontal_spacing=0.015, vertical_spacing=0.18 / rows)
    axis = [literal(f"{place} {token}") for place, token in enumerate(tokens)]
    hover = "%{y} attends to %{x}<br>with weight %{z:.2f}<extra></extra>"
    for place, (condition, head) in enumerate(cells):
        if head < heads:
            heat = go.Heatmap(z=patterns[condition, head], x=axis, y=axis, coloraxis="coloraxis", hovertemplate=hover)
            figure.add_trace(heat, row=place // columns + 1, col=place % columns + 1)
    frame = {"showticklabels": False, "ticks": "", "mirror": True, "showgrid": False, "type": "category"}
    figure.update_xaxes(**frame).update_yaxes(autorange="reversed", **frame).update_annotations(font_size=11)
    colours = {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": 0.6, "colorbar": {"title": "weight", "thickness": 14}}
    return styled(figure.update_layout(coloraxis=colours), title, 120 + 165 * rows)


def pool_controls(table: pd.DataFrame, keys: list[str], value: str) -> pd.DataFrame:
    """The rows marked `control` as one series, "random", whose error bars span them all."""
    spread = {value: "mean", f"{value}_low": "min", f"{value}_high": "max"}
    controls = table[table["control"]].groupby(keys, sort=False)[value].agg(**spread).reset_index()
    return pd.concat([table[~table["control"]].astype({"dim": str}), controls.assign(dim="random")])
