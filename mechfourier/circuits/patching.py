"""Exact patches of some pairs, and how much of the gap each recovers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mechfourier.circuits.pairs import Pairs
from mechfourier.core.stats import ratio_columns
from mechfourier.core.verdicts import judged, untested
from mechfourier.interventions import patch_from
from mechfourier.study import INTACT, Evidence, Trial

WHOLE = "the source's last state"


@dataclass(frozen=True)
class Patched:
    """The gap under each of some patches, and under `WHOLE`, which gives the source's own."""

    evidence: Evidence

    def gains(self, name: Any) -> Float[Tensor, " pair"]:
        return self.evidence.scores[name]["metric"] - self.evidence.scores[INTACT]["metric"]

    def recovery(self, name: Any) -> dict[str, float]:
        return ratio_columns("recovery", self.gains(name), self.gains(WHOLE))

    def draws(self) -> pd.DataFrame:
        """The recovery of each control's draws, after that of the "real" patch."""
        draws = self.evidence.draws().reindex(columns=["control", "draw", "metric_change"])
        return draws[["control", "draw"]].assign(recovery=draws["metric_change"] / float(self.gains(WHOLE).mean()))

    def test(self, name: Any) -> dict[str, Any]:
        """The recovery of the one patch that has controls, beside theirs, and how many answers follow the source."""
        random, follow = self.draws().query("control != 'real'")["recovery"], self.evidence.scores[name]["follow"]
        beside = {"control_recovery": random.mean(), "draws": len(random)}
        verdict = judged(self.evidence.contests).get(name, untested())
        return {"pairs": len(follow), **self.recovery(name), "follow": float(follow.mean()), **beside, **verdict}


def patch_each(pairs: Pairs, conditions: Mapping[Any, Any], controls: int = 0) -> Patched:
    """Only a `Trial` gets controls."""
    study = pairs.problems.study
    whole = patch_from(pairs.sources.study.data, sites="resid", layers=study.parts.n_layers - 1)
    trials = {
        name: own if isinstance(own, Trial) else Trial(own, controls=False)
        for name, own in {**conditions, WHOLE: whole}.items()
    }
    observe = {"follow": pairs.follows} if any(trial.controls for trial in trials.values()) else None
    options: dict[str, Any] = {"controls": controls, "control_examples": None, "direction": "rise"}
    return Patched(study.weigh(trials, metric=pairs.gap, observe=observe, label="Patching", **options))
