"""A real value in front of the random draws that it has to beat."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.theme import COLOURS, axis_names, error_bars, literal, styled

_CONTROLS = {
    "directions": ("random directions", "#777777", "circle"),
    "components": ("random components", COLOURS[4], "square"),
    "push": ("a random push of the same length", COLOURS[2], "triangle-up"),
    "units": ("random heads or neurons", "#777777", "circle"),
    "largest entries": ("the largest other entries", COLOURS[4], "square"),
    "dims": ("random dimensions", "#777777", "circle"),
}
_ROW_HEIGHT, _TALLEST = 46, 1600


def control_name(kind: str) -> str:
    """What sentences and legends call a kind of control."""
    return _CONTROLS.get(kind, (kind,))[0]


def beside_draws(
    real: pd.DataFrame,
    draws: pd.DataFrame,
    name: str,
    value: str,
    *,
    title: str,
    label: str | None = None,
    percent: bool = False,
) -> go.Figure:
    """A line for each row of `real`: its `value` as a diamond with its interval, and every draw as a small mark.

    Args:
        real: Has the columns `name` and `value`, and may have the interval `{value}_low` to `{value}_high`.
        draws: Has `name`, `value` and `control`, the kind of each draw. It may be empty.
        name: The column that says which condition a row is.
        value: The column to draw.
        title: The figure's title.
        label: What to call the value on its axis. By default, its usual name.
        percent: Show the value as a percentage.
    """
    lines = {condition: line for line, condition in enumerate(real[name])}
    figure = go.Figure()
    drawn = draws[(draws["control"] != "real") & draws[name].isin(list(lines))] if len(draws) else draws
    kinds = list(drawn["control"].unique()) if len(drawn) else []
    for kind, offset in zip(kinds, np.linspace(0.18, 0.42, len(kinds)), strict=True):
        own = drawn[drawn["control"] == kind]
        legend, colour, symbol = _CONTROLS.get(kind, (kind, "#777777", "circle"))
        figure.add_scatter(
            x=own[value],
            y=[lines[condition] + offset for condition in own[name]],
            name=literal(legend),
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 5, "opacity": 0.6},
            hovertemplate="%{x:.3g}",
        )
    figure.add_scatter(
        x=real[value],
        y=list(range(len(real))),
        name="real",
        mode="markers",
        marker={"color": COLOURS[0], "symbol": "diamond", "size": 11},
        error_x=error_bars(real, value, thickness=1.5, width=3),
        hovertemplate="%{x:.3g}",
    )
    names = [literal(str(condition)[:40]) for condition in real[name]]
    figure.update_yaxes(tickvals=list(range(len(real))), ticktext=names, range=[len(real) - 0.3, -0.5], zeroline=False)
    figure.update_xaxes(title_text=label or axis_names([value], None)[value], tickformat=".0%" if percent else None)
    figure.update_layout(legend={"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "reversed"})
    return styled(figure, title, min(200 + len(real) * (_ROW_HEIGHT if kinds else 18), _TALLEST))
