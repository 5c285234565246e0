"""The figures of a circuit's neurons, and of the two accounts of them."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.charts import chart
from mechfourier.plots.theme import DIVERGING, panels, styled

_OF_A_KIND = 5


def kept(table: pd.DataFrame) -> go.Figure:
    shuffled = table[["parameters"]].assign(account="random: shuffled " + table["account"], keeps=table["shuffled"])
    both, title = pd.concat([table, shuffled]), "What each account keeps, from the means (0%) to the intact model"
    figure = chart("line", both, "parameters", "keeps", color="account", percent=True, title=title)
    return figure.update_xaxes(type="log", dtick=None, tickvals=table["parameters"].unique())


def grids(table: pd.DataFrame, operands: np.ndarray, values: np.ndarray) -> go.Figure:
    """A row for each kind. A sample has gaps, so a panel averages over a digit or over stretches, as shows most."""
    in_turns = table.loc[table.groupby(["kind", "of"]).cumcount().sort_values(kind="stable").index]
    kinds = [own.head(_OF_A_KIND) for _, own in in_turns.groupby("kind")]
    figure = panels(len(kinds), _OF_A_KIND, horizontal_spacing=0.06, vertical_spacing=0.42 / len(kinds))
    stretches = operands - (operands - operands.min(0)) % (np.ptp(operands, axis=0) // 10 + 1)
    views = {"": stretches, "units of ": operands % 10, "tens of ": operands // 10 % 10}
    for row, own in enumerate(kinds, 1):
        for col, neuron in enumerate(own.itertuples(), 1):
            read, place = pd.Series(values[:, neuron.Index]), {"row": row, "col": col}
            cells = {name: (read - read.mean()).groupby([view[:, 1], view[:, 0]]) for name, view in views.items()}
            name = pd.Series({name: view.transform("mean").var() for name, view in cells.items()}).idxmax()
            grid = cells[name].mean().unstack()
            figure.add_heatmap(z=grid.to_numpy(), x=grid.columns, y=grid.index, name="", **place)
            figure.update_xaxes(title=f"{name}a", **place).update_yaxes(title=f"{name}b", **place)
            text = f"{neuron.layer}.{neuron.neuron}: <b>{neuron.kind}</b><br>{neuron.of} &nbsp;{neuron.form}"
            figure.add_annotation(text=text, xref="x domain", yref="y domain", x=0.5, y=1, yanchor="bottom", **place)
    figure.update_traces(colorscale=DIVERGING, zmid=0, showscale=False).update_annotations(showarrow=False)
    figure.update_xaxes(showgrid=False, zeroline=False).update_yaxes(showgrid=False, zeroline=False)
    title = "Top neurons of each kind, above their means (blue) and below"
    return styled(figure.update_layout(font_size=10, margin_t=100), title, 100 + 215 * len(kinds))
