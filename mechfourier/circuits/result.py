"""The result of a trace."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.circuits.search import ENOUGH
from mechfourier.circuits.units import patches
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.core.verdicts import FOUND, NOT_FOUND, UNDECIDED, listed
from mechfourier.data import Problems
from mechfourier.plots import circuits
from mechfourier.study import Intervention

_NAMED = 3


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Trace(Result):
    """One row for each `layer`, `unit` and `position`, the largest effect first, whichever its sign.

    The gap is the logit of the source's answer less that of the problem's own. `recovery` is the share of the way to
    the sources' gap that patching the unit goes, and `estimate` is the same to first order. The units that were really
    patched come first, and the others' recovery is empty. Both use all the pairs.

    Attributes:
        circuit: The fewest top units that recover 80% together on half of the pairs. Or else the best set.
        curve: The `recovery` of the top units by their number, `size`, on that half.
        test: The circuit on the other half: its `recovery`, how many answers `follow` the source, and its `verdict`
            against as many random units.
        draws: The recovery of each random set.
        attention: Where each top head attends in the first problem, from its position.
        sources: The arguments that make the sources again.
    """

    title = "Trace"
    glossary: ClassVar = {
        "unit": ("label", "The head or the neuron, counting from 0. Over layers, attn or mlp."),
        "position": ("label", "The tokens at which it is patched."),
        "estimate": ("change", "The recovery to first order. It only nominates."),
        "recovery": ("change", "The share of the gap between the two answers that patching it recovers."),
    }

    circuit: pd.DataFrame
    curve: pd.DataFrame
    test: pd.DataFrame
    draws: pd.DataFrame
    attention: pd.DataFrame
    sources: dict[str, Any]

    def patch(self, count: int | None = None) -> list[Intervention]:
        """The patch of some units from the sources, for `mf.patched` or as a condition of `mf.sweep`.

        Args:
            count: How many of the table's first rows. By default, the circuit.
        """
        if count is None and self.circuit.empty:
            raise InputError("This trace has no circuit. Give a count of the top units, as in patch(2).")
        if count is not None:
            check_count("count", count, 1, len(self.table))
        units = self.circuit if count is None else self.table.head(count)
        return patches(units, self.provenance["over"], Problems(**self.sources))

    def summary(self) -> str:
        measure = "recovery" if self.table["recovery"].notna().any() else "estimate"
        top = self.table.dropna(subset=measure).head(_NAMED)
        effects = [f"{name} ({value:z.0%})" for name, value in zip(self._names(top), top[measure], strict=True)]
        how = "Patched one at a time" if measure == "recovery" else "By estimate"
        moved = f"the wave of period {period:g}" if (period := self.provenance.get("period")) else "the answer"
        opening = f"{how}, the {self.provenance['over']} that move {moved} most towards or from the source's are"
        return " ".join([f"{opening} {listed(effects)}.", *self._circuit_sentences()])

    def overview(self) -> pd.DataFrame:
        """The first twelve units."""
        return self.table.head(12)

    def figure(self) -> Figure:
        """Each unit's recovery, or its estimate where it was not patched. Neurons are summed by layer."""
        return circuits.effects(self.table, self.provenance["over"])

    def figures(self) -> list[Figure]:
        """That map, the recovery against the circuit's size, and where the top heads attend."""
        figures = [self.figure()]
        if len(self.test):
            figures.append(circuits.curve(self.curve, self.test, self.draws, self.provenance["over"], ENOUGH))
        return figures + ([circuits.attention(self.attention)] if len(self.attention) else [])

    def _names(self, units: pd.DataFrame) -> list[str]:
        several = self.table["position"].nunique() > 1
        return [f"{row.layer}.{row.unit}" + (f" at {row.position!r}" if several else "") for row in units.itertuples()]

    def _circuit_sentences(self) -> list[str]:
        if self.test.empty:
            return []
        test, size = self.test.iloc[0], len(self.circuit)
        found = f"A circuit of {size:,} recovers {test.recovery:.0%} on {test.pairs:,} other pairs"
        if self.curve["recovery"].max() < ENOUGH:
            found = (
                f"No set of them recovers {ENOUGH:.0%}. The best, of {size:,}, gets {test.recovery:.0%} on other pairs"
            )
        sentences = [f"{found}, and {test.follow:.0%} of the answers become the source's."]
        random = f"As many random ones recover {test.control_recovery:z.0%}"
        endings = {FOUND: ".", NOT_FOUND: ", which it does not beat.", UNDECIDED: ", in too few draws for a verdict."}
        if test["draws"]:
            return [*sentences, random + endings[test.verdict]]
        return [*sentences, "That is no clear recovery."] if test.verdict == NOT_FOUND else sentences
