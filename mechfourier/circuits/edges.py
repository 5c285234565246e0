"""`mf.trace_edges`: a patch for each edge from a source, through heads and then neurons, to the answer."""

from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import pandas as pd
import torch

from mechfourier.circuits.pairs import Pairs, lined_up
from mechfourier.circuits.patching import patch_each
from mechfourier.circuits.units import patches_in, random_sets, unit_table
from mechfourier.core.edit import Edit, Point, check_below
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.replacement import replacement
from mechfourier.core.result import Result
from mechfourier.core.verdicts import ROUNDS
from mechfourier.data import Problems
from mechfourier.study import Batch, Draws, Numbers, Tally, Trial

_ROUTE = "the whole route"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Edges(Result):
    """One row for each edge, from its `start` to its `end`, with its `recovery`. Edges overlap, and do not add up.

    At `step` 0 some heads are patched from the source, and at 2 some neurons are. At 1, neurons get the values that
    they take under the heads' patch, and nothing else changes.

    Attributes:
        test: The whole route: step 1 with all the heads and all the neurons, against as many random neurons.
        draws: The recovery of each random set.
    """

    title = "Edges of a circuit"
    glossary: ClassVar = {
        "step": ("label", "0 leads to heads, 1 from those to neurons, and 2 from those to the answer."),
        "start": ("label", "Where the edge begins."),
        "end": ("label", "Where it leads."),
        "recovery": ("change", "The share of the gap between the two answers that its patch recovers."),
    }

    test: pd.DataFrame
    draws: pd.DataFrame

    def summary(self) -> str:
        top = self.table.loc[self.table["recovery"].fillna(0).idxmax()]
        whole = [f"The whole route recovers {row.recovery:.0%}." for row in self.test.itertuples()]
        return " ".join([f"The strongest edge, from {top.start} to {top.end}, recovers {top.recovery:.0%}.", *whole])


def trace_edges(
    model: Any,
    problems: Problems,
    sources: Problems,
    nodes: pd.DataFrame,
    *,
    controls: int = 19,
    numbers: Numbers = None,
    seed: int = 0,
) -> Edges:
    """Measure the edges between groups of heads and groups of neurons, at the token that tells the answers apart.

    Args:
        model: A TransformerLens decoder.
        problems: Prompts with their answers. Give others than those which chose the nodes.
        sources: For each problem, a prompt with another answer, as in `mf.trace`.
        nodes: A row for each unit: its `site`, "head" or "neuron", its `layer` and `unit`, and the name of its `node`.
            With heads alone, only the edges that lead to them are measured.
        controls: How many sets of random neurons the whole route is set against.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the controls.
    """
    check_count("controls", controls, 0, ROUNDS[-1])
    has_columns = isinstance(nodes, pd.DataFrame) and {"site", "layer", "unit", "node"} <= set(nodes)
    if not has_columns or set(nodes["site"]) - {"neuron"} != {"head"}:
        raise InputError("nodes= takes a table of site, layer, unit and node, with some heads and perhaps neurons.")
    pairs = lined_up(model, problems, sources, "last", numbers, seed)
    study, nodes = pairs.problems.study, nodes[["site", "layer", "unit", "node"]].assign(position="last")
    heads, neurons = (nodes[nodes["site"] == site] for site in ("head", "neuron"))
    steps: dict[Any, Any] = {(0, "source", name): patches_in(pairs, "heads", own) for name, own in _by_node(heads)}
    with study.reusing():
        if len(neurons):
            steps |= _onward(pairs, heads, neurons)
        patched = patch_each(pairs, steps, controls)
    edges = [own for own in steps if own != _ROUTE]
    return Edges(
        table=pd.DataFrame(edges, columns=["step", "start", "end"]).join(pd.DataFrame(map(patched.recovery, edges))),
        test=pd.DataFrame([patched.test(_ROUTE)] if len(neurons) else []),
        draws=patched.draws(),
        provenance=study.provenance(controls=controls),
    )


def _by_node(units: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    return list(units.groupby("node", sort=False))


def _onward(pairs: Pairs, heads: pd.DataFrame, neurons: pd.DataFrame) -> dict[Any, Any]:
    """The conditions of the edges to and from the neurons, and that of the whole route."""
    study = pairs.problems.study
    points = study.parts.points(["neuron"], sorted(set(neurons["layer"])))
    for layer, own in neurons.groupby("layer"):
        check_below("neurons", own["unit"], study.parts.units(Point("neuron", layer)))
    every = unit_table(study.parts, "neurons", points, ["last"])
    neurons = neurons.merge(every.reset_index()).set_index("index")

    def values(batch: Batch) -> Tally:
        return Tally(rows={"values": torch.cat([batch[point].cpu() for point in points], dim=1)})

    fetching = {name: patches_in(pairs, "heads", own) for name, own in [*_by_node(heads), (_ROUTE, heads)]}
    seen = study.total(values, sites=points, under=fetching, label="Following the heads")

    def through(head: Any, own: pd.DataFrame) -> Edit:
        return replacement(own[["layer", "unit"]], seen[head].rows["values"][:, own.index.tolist()])

    def random_neurons(draws: Draws) -> dict[str, list[Edit]]:
        return {"units": [through(_ROUTE, own) for own in random_sets(every, neurons, draws)]}

    groups = _by_node(neurons)
    return {
        **{(1, head, name): through(head, own) for (head, _), (name, own) in product(_by_node(heads), groups)},
        **{(2, name, "answer"): patches_in(pairs, "neurons", own) for name, own in groups},
        _ROUTE: Trial(through(_ROUTE, neurons), random_neurons),
    }
