"""The result of `neuron_accounts`."""

from dataclasses import dataclass
from itertools import permutations
from typing import ClassVar

import pandas as pd
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.result import Result
from mechfourier.core.verdicts import FOUND, listed
from mechfourier.plots import accounts as plots


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NeuronAccounts(Result):
    """One row for each neuron, in the trace's order: its `kind`, the quantity that it is `of`, and its `form`.

    A name needs half of the variance `explained` on pairs that were not fitted, and q ≤ 0.05 against shuffled pairs.

    Attributes:
        kept: What each `account` `keeps` with so many `terms` a neuron, from 0 for the right answer's log odds with the
            neurons at their means to 1 for the intact model's. `shuffled` is the same for a fit to shuffled operands.
        layers: The same for one `layer`'s neurons at a time, with the terms of `test`.
        test: The better `account`, on other pairs than chose it: its `lead`, and its `verdict` against shuffled fits.
        operands: The pairs that were read, the fitted ones first.
        values: Each neuron's activation on them.
    """

    title = "What the circuit's neurons compute"
    glossary: ClassVar = {
        "kind": ("label", "The simplest form that does as well as any: wave, residues, table, range, carry or none."),
        "of": ("label", "What it is a function of."),
        "neurons": ("count", "How many of the circuit's neurons."),
        "first_layer": ("label", "The first layer that has one."),
        "last_layer": ("label", "The last layer that has one."),
        "explained": ("share", "The share of the variance that the form explains, on pairs that were not fitted."),
    }

    kept: pd.DataFrame
    layers: pd.DataFrame
    test: pd.DataFrame
    operands: Int[Tensor, "pair 2"]
    values: Float[Tensor, "pair neuron"]

    @property
    def verdict(self) -> str:
        """The account that wins: "waves", "tables" or "neither"."""
        return "neither" if self._obstacle() else self.test["account"][0]

    def summary(self) -> str:
        test, kept = self.test.iloc[0], self.kept.pivot(index="terms", columns="account")
        keeps = kept["keeps"].loc[test.terms]
        opening = f"{test.account.capitalize()} are the better account of the circuit's neurons"
        if obstacle := self._obstacle():
            opening = f"Neither waves nor tables win for the circuit's neurons, since {obstacle}"
        for name, rival in permutations(keeps.index):
            ahead = list(kept.index[kept["keeps_low", name] > kept["keeps_high", rival]])
            if ahead and name != self.verdict:
                opening += f"; {name} lead with {listed(ahead)} term{'s' * (ahead != [1])}"
        sizes = (
            f" With {test.terms} term{'s' * int(test.terms > 1)} a neuron, waves keep {keeps['waves']:.0%} and "
            f"tables {keeps['tables']:.0%} of the log odds that are lost with the neurons at their means, which leave "
            f"{test.means_accuracy:.0%} of {test.pairs:,} held-out answers right."
        )
        kinds = listed(f"{kind} ({count:,})" for kind, count in self.table["kind"].value_counts().items())
        return f"{opening}.{sizes if pd.notna(test.keeps) else ''} One by one, they are named {kinds}."

    def overview(self) -> pd.DataFrame:
        """The neurons in groups of one kind and quantity, from the earliest to the latest."""
        columns = {"neurons": ("layer", "size"), "first_layer": ("layer", "min"), "last_layer": ("layer", "max")}
        groups = self.table.groupby(["kind", "of"], as_index=False).agg(**columns, explained=("explained", "median"))
        return groups.sort_values(["first_layer", "last_layer"], ignore_index=True)

    def figure(self) -> Figure:
        """What each account keeps, against its parameters."""
        return plots.kept(self.kept)

    def figures(self) -> list[Figure]:
        """That, and the grids of each kind's top neurons."""
        return [self.figure(), plots.grids(self.table, self.operands.numpy(), self.values.numpy())]

    def _obstacle(self) -> str | None:
        test = self.test.iloc[0]
        excess = 2 * max(test.keeps - 1, 0)  # A fit that outdoes the model is as far from it as one that falls short.
        cleared = {
            "the model does as well with them at their means": pd.notna(test.keeps),
            "the better keeps under half of what they do": test.keeps >= 0.5,
            "the two do about as well": test.lead_low > excess and test.lead >= 0.05 + excess,
            "the better is not shown to beat a fit to shuffled operands": test.verdict == FOUND,
        }
        return next((reason for reason, is_cleared in cleared.items() if not is_cleared), None)
