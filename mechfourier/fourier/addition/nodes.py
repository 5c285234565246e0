"""The diagram's routes, and its nodes of heads and of neurons."""

from typing import NamedTuple

import pandas as pd

from mechfourier.circuits.result import Trace
from mechfourier.fourier.accounts.result import NeuronAccounts


class Route(NamedTuple):
    """From what the sources change, by its name in the diagram, to the digit of the answer that this moves."""

    starts: dict[str, str]
    digit: str


ROUTES = {
    "units": Route({"a's units": "a units", "b's units": "b units"}, "units digit"),
    "tens": Route({"a's tens": "a tens", "b's tens": "b tens"}, "tens digit"),
    "carry": Route({"both units": "carry"}, "tens digit"),
}
_OTHERS = "other neurons"
_MOST_GROUPS, _LEAST_OF_A_GROUP = 4, 0.05
_GROUPS = {"wave": "waves of {}", "residues": "residues of {}", "table": "tables of {}", "range": "ranges of {}"}


def head_nodes(heads: Trace) -> pd.DataFrame:
    """The circuit's heads. Where the top two recover half, each is a `node`. The others are one together."""
    own = heads.circuit.assign(site="head", node="heads")
    if heads.curve.query("size <= 2")["recovery"].max() >= 0.5:
        own["node"] = [f"head {row.layer}.{row.unit}" if row.Index < 2 else "other heads" for row in own.itertuples()]
    return own


def neuron_nodes(neurons: Trace, accounts: NeuronAccounts | None) -> pd.DataFrame:
    """The circuit's neurons. The kinds that do most are a `node` each, from the earliest, and the others are one."""
    own = neurons.circuit.merge(neurons.table).assign(site="neuron", node="neurons")
    if accounts is not None:
        named = own.merge(accounts.table.rename(columns={"neuron": "unit"}))
        own["node"] = [
            "the carry" if row.kind == "carry" else _GROUPS.get(row.kind, _OTHERS).format(row.of)
            for row in named.itertuples()
        ]
        shares = own[own["node"] != _OTHERS].groupby("node")["estimate"].sum() / own["estimate"].sum()
        own.loc[~own["node"].isin(shares[shares >= _LEAST_OF_A_GROUP].nlargest(_MOST_GROUPS).index), "node"] = _OTHERS
    depth = own.groupby("node")["layer"].transform("mean").where(own["node"] != _OTHERS)
    return own.loc[depth.sort_values(kind="stable").index, [*neurons.circuit, "site", "node"]]
