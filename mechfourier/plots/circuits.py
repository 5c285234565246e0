"""The figures of a trace."""

import pandas as pd
import plotly.graph_objects as go

from mechfourier.plots.grids import heatmaps
from mechfourier.plots.theme import COLOURS, CONTROL, SEQUENTIAL, error_bars, literal, styled


def effects(table: pd.DataFrame, over: str) -> go.Figure:
    table = table.assign(effect=table["recovery"].fillna(table["estimate"]), position=table["position"].map(str))
    if over == "neurons":
        table = table.groupby(["layer", "position"], as_index=False, sort=False)["effect"].sum().assign(unit="all")
    table = table.sort_values(["layer", "unit"], kind="stable")
    labels = {"unit": {"heads": "head", "layers": "module"}.get(over, over), "effect": "recovery"}
    facet = "position" if table["position"].nunique() > 1 else None
    title = f"What patching the {over} recovers (estimated, but for the top ones)"
    return heatmaps(table, "layer", "unit", "effect", facet=facet, signed=True, labels=labels, title=title)


def curve(by_size: pd.DataFrame, test: pd.DataFrame, draws: pd.DataFrame, over: str, enough: float) -> go.Figure:
    figure, random = go.Figure(), draws.loc[draws["control"] != "real", "recovery"]
    figure.add_scatter(x=by_size["size"], y=by_size["recovery"], name="on the pairs that choose", mode="lines+markers")
    figure.add_scatter(
        x=test["size"],
        y=test["recovery"],
        error_y=error_bars(test, "recovery"),
        name="the circuit, on other pairs",
        mode="markers",
        marker={"color": COLOURS[1], "symbol": "diamond", "size": 11},
    )
    sizes = test["size"].tolist() * len(random)
    figure.add_scatter(x=sizes, y=random, name="as many random ones", mode="markers", marker_color=CONTROL)
    figure.add_hline(y=enough, line={"dash": "dot", "color": CONTROL, "width": 1})
    figure.update_xaxes(title=f"{over} patched together", type="log", dtick="D2")
    figure.update_yaxes(title="recovery", tickformat=".0%", rangemode="tozero")
    return styled(figure, "Recovery against the circuit's size")


def attention(table: pd.DataFrame) -> go.Figure:
    heads, keys = table[table["key"] == 0], table.drop_duplicates("key")
    names = [literal(f"{row.layer}.{row.unit} from {row.position}") for row in heads.itertuples()]
    shares = table["attention"].to_numpy().reshape(len(heads), len(keys))
    figure = go.Figure(go.Heatmap(z=shares, y=names, zmin=0, colorscale=SEQUENTIAL, colorbar_title="attention"))
    tokens = [literal(repr(token)[1:-1]) for token in keys["token"]]
    figure.update_xaxes(tickvals=keys["key"], ticktext=tokens, tickangle=0 if len(keys) > 30 else None)
    figure.update_yaxes(type="category", autorange="reversed")
    return styled(figure, "Where the top heads attend, in the first problem", 190 + 30 * len(heads))
