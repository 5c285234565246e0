"""The diagram's nodes, and the patch that measures each edge between them."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import torch

from mechfourier.circuits.pairs import Pairs
from mechfourier.circuits.patching import Patched, patch_each
from mechfourier.circuits.result import Trace
from mechfourier.circuits.units import UNIT, patches_in, random_sets, unit_table
from mechfourier.core.edit import Edit
from mechfourier.fourier.accounts.replacing import replacement
from mechfourier.fourier.accounts.result import NeuronAccounts
from mechfourier.study import Batch, Draws, Tally, Trial


class Route(NamedTuple):
    """From what the sources change, by its name in the diagram, to the digit of the answer that this moves."""

    starts: dict[str, str]
    digit: str


ROUTES = {
    "units": Route({"a's units": "a units", "b's units": "b units"}, "units digit"),
    "tens": Route({"a's tens": "a tens", "b's tens": "b tens"}, "tens digit"),
    "carry": Route({"both units": "carry"}, "tens digit"),
}
PATH, _OTHERS = "the whole route", "other neurons"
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
    return own.loc[depth.sort_values(kind="stable").index, [*UNIT, "site", "node"]]


def measured(
    route: str, pairs_of: Mapping[str, Pairs], nodes: pd.DataFrame, controls: int
) -> tuple[pd.DataFrame, Patched]:
    """Each edge's recovery, and the patches that hold the whole route's.

    From an operand to some heads, they are patched from sources that differ in that digit alone. From heads to neurons,
    the neurons get the values that they take under the heads' patch, and nothing else changes. From neurons to the
    answer, they are patched from the source.
    """
    heads, neurons = (own for _, own in nodes.groupby("site"))
    by_head, edges = dict(list(heads.groupby("node", sort=False))), []
    for start, change in ROUTES[route].starts.items():
        pairs = pairs_of[change]
        patched = patch_each(pairs, {name: patches_in(pairs, "heads", own) for name, own in by_head.items()})
        edges += [{"step": 0, "start": start, "end": name, **patched.recovery(name)} for name in by_head]

    pairs = pairs_of[route]
    study = pairs.problems.study
    points = study.parts.points(["neuron"], sorted(set(neurons["layer"])))
    every = unit_table(study.parts, "neurons", points, ["last"])
    neurons = neurons.merge(every.reset_index()).set_index("index")

    def values(batch: Batch) -> Tally:
        return Tally(rows={"values": torch.cat([batch[point].cpu() for point in points], dim=1)})

    fetching = {name: patches_in(pairs, "heads", own) for name, own in (by_head | {PATH: heads}).items()}
    seen = study.total(values, sites=points, under=fetching, label="Following the heads")

    def through(head: Any, own: pd.DataFrame) -> Edit:
        return replacement(own[["layer", "unit"]], seen[head].rows["values"][:, own.index.tolist()])

    def random_neurons(draws: Draws) -> dict[str, list[Edit]]:
        return {"units": [through(PATH, own) for own in random_sets(every, neurons, draws)]}

    by_group = dict(list(neurons.groupby("node", sort=False)))
    steps: dict[Any, Any] = {
        (1, head, name): through(head, by_group[name]) for head, name in product(by_head, by_group)
    }
    steps |= {(2, name, ROUTES[route].digit): patches_in(pairs, "neurons", own) for name, own in by_group.items()}
    patched = patch_each(pairs, steps | {PATH: Trial(through(PATH, neurons), random_neurons)}, controls)
    edges += [dict(zip(("step", "start", "end"), own, strict=True)) | patched.recovery(own) for own in steps]
    return pd.DataFrame(edges), patched
