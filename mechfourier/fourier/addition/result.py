"""The result of `trace_addition`."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.verdicts import FOUND, listed
from mechfourier.fourier.accounts.result import NeuronAccounts
from mechfourier.plots import diagram

_WINNERS = {"waves": "waves beat tables", "tables": "tables beat waves", "neither": "neither waves nor tables win"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AdditionCircuit(Result):
    """One row for each edge of each `route`, from its `start` to its `end`, with the `recovery` of its patch.

    The routes are "units", "tens" and "carry". `step` 0 leads from an operand's digit to heads, 1 from those to a group
    of neurons, and 2 from that to the answer. Edges overlap, and so do not add up.

    Attributes:
        nodes: The heads and the neurons of each route, and the `node` that each belongs to.
        routes: The `recovery` when all of a route's neurons get the values that they take under a patch of all its
            heads, and its `verdict` against as many random neurons.
        errors: The `accuracy` on all sums, on those with a carry from the units, and on those without.
        accounts: What the neurons compute, for each token at which they act.
    """

    title = "How the model adds"
    opens: ClassVar = True
    glossary: ClassVar = {
        "route": ("label", "What differs between each sum and its source."),
        "heads": ("count", "The fewest heads that recover 80% on the pairs that chose them."),
        "neurons": ("count", "The fewest neurons that do."),
        "recovery": ("share", "How far the answer moves to the source's, through those heads and then those neurons."),
        "unexplained": ("share", "The rest, which takes other ways."),
        "follow": ("share", "The answers that become the source's."),
        "control_recovery": ("share", "The recovery through as many random neurons of the same layers."),
        "sums": ("label", "Whether their units carry."),
        "wrong": ("count", "How many the model gets wrong."),
    }

    nodes: pd.DataFrame
    routes: pd.DataFrame
    errors: pd.DataFrame
    accounts: dict[str, NeuronAccounts]

    def summary(self) -> str:
        every, carry, plain = self.errors.itertuples()
        score = f"{self.provenance['model']} gets {every.accuracy:.0%} of {every.problems:,} sums right"
        if (found := self._found()).empty:
            return f"{score}, and no circuit that adds was found in it."
        if every.wrong:
            score += f": it misses {carry.wrong} of {carry.problems} with a carry, and {plain.wrong} of "
            score += f"{plain.problems} without"
        shares = listed(f"{own:.0%}" for own in found["recovery"])
        carried = (
            f"These routes carry {shares} of the effect of changing those digits, and leave the rest unexplained. As "
            f"many random neurons carry at most {found['control_recovery'].max():z.1%}."
        )
        winners = ", and ".join(
            _WINNERS[own.verdict] + f" for the {token}" * (token != "answer") for token, own in self.accounts.items()
        )
        rivals = [f"As accounts of the neurons, {winners}."] if winners else []
        return " ".join([f"{score}.", *map(self._way, found["route"]), carried, *rivals])

    def overview(self) -> pd.DataFrame:
        """Each whole route, or without any the errors."""
        if self.routes.empty:
            return self.errors
        shown = ["route", "heads", "neurons", "recovery", "recovery_low", "recovery_high", "unexplained", "follow"]
        return self.routes.assign(unexplained=1 - self.routes["recovery"])[[*shown, "control_recovery", "verdict"]]

    def figure(self) -> Figure:
        """The routes that beat their controls."""
        if self._found().empty:
            raise InputError("No circuit was found, so there is no diagram.")
        return diagram.routes(self._found(), self.nodes, self.table)

    def figures(self) -> list[Figure]:
        return [self.figure()] if len(self._found()) else []

    def _found(self) -> pd.DataFrame:
        return self.routes[self.routes["verdict"] == FOUND] if len(self.routes) else self.routes

    def _way(self, route: str) -> str:
        heads, neurons = (own for _, own in self.nodes[self.nodes["route"] == route].groupby("site"))
        some = listed((f"{row.layer}.{row.unit}" for row in heads.itertuples()), 3)
        many = f"{len(neurons):,} neurons in {diagram.layers_of(neurons)}"
        if len(neurons) == 1:
            many = f"the one neuron {neurons['layer'].item()}.{neurons['unit'].item()}"
        return (
            f"The {route} {'goes' if route == 'carry' else 'go'} through head{'s' * (len(heads) > 1)} {some} to {many}."
        )
