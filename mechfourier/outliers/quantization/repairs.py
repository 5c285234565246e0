"""The recipe beside its rivals on held-out data, and which of them the scores support, if any."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from mechfourier.core.stats import after_looks, interval_columns, rate_interval, ratio_interval
from mechfourier.core.verdicts import judged, untested
from mechfourier.outliers.quantization.ladder import Ladder
from mechfourier.outliers.quantization.measures import Judge
from mechfourier.outliers.quantization.recipes import Recipe
from mechfourier.outliers.quantization.result import MIX, PER_TOKEN, RANDOM_RECIPES, RULE, SMOOTHED, WEIGHTS_ALONE
from mechfourier.study import INTACT, Draws, Scores, Study, Trial

_FEWEST_TEXTS, _FEWEST_PIECES, _FEWEST_PREDICTIONS = 4, 16, 32
_ROUNDING = 1e-5
_SLOW_KERNELS = 2.0  # To give up integer products is taken to cost as much as two more bits a weight.


class Repair(NamedTuple):
    """A recipe, and what it changes in the arguments of `mf.quantized`."""

    recipe: Recipe
    changes: Mapping[str, Any] = {}


class Decision(NamedTuple):
    """The `repair` to advise, or else the `reason` why none is. It `is_open` if more data may change it."""

    repair: str = ""
    reason: str = ""
    is_open: bool = False


def repairs_of(ladder: Ladder, mix: Recipe, mean_bits: float | None) -> dict[str, Repair]:
    """The smallest format comes first. The repairs that treat the inputs otherwise make no recipe of a given size."""
    repairs = {f"all {name}": Repair(recipe) for name, recipe in ladder.uniform().items()}
    if mean_bits is None and ladder.rounds_inputs:
        changes: dict[str, dict[str, Any]] = {PER_TOKEN: {"inputs": "token"}} if ladder.is_static else {}
        changes |= {SMOOTHED: {"smooth": True}, WEIGHTS_ALONE: {"inputs": None, "input_bits": None}}
        repairs |= {name: Repair(ladder.plain, own) for name, own in changes.items()}
    rules = {name: ladder.menu.rule_of_thumb(name, mean_bits or ladder.menu.mean_bits(mix)) for name in ladder.formats}
    for name, recipe in {MIX: mix, **{f"{RULE} with {name}": own for name, own in rules.items()}}.items():
        if Repair(recipe) not in repairs.values():
            repairs[name] = Repair(recipe)
    return repairs


@dataclass(frozen=True)
class Comparison:
    """Some repairs and their goal, which is a size or else a budget.

    Attributes:
        chance: The accuracy that the full model has to beat, if the data has answers.
    """

    ladder: Ladder
    judge: Judge
    repairs: dict[str, Repair]
    mean_bits: float | None
    budget: float
    chance: float | None

    def decide(self, rounds: list[Study]) -> tuple[pd.DataFrame, Decision, Study]:
        """The scores, the decision, and the first of ever larger studies that was enough for it."""
        conditions = {name: self.ladder.rounding(own.recipe, **own.changes) for name, own in self.repairs.items()}
        for look, study in enumerate(rounds):
            scores = self.judge.weigh(study, conditions, controls=0, label="Comparing repairs").scores
            table = pd.DataFrame([self._row(name, scores[name], look) for name in conditions], list(conditions))
            decided = self._doubt(study, scores[INTACT]) or (
                _for_budget(table, self.budget) if self.mean_bits is None else self._for_size(table, scores, look)
            )
            if not decided.is_open:
                break
        return table, decided, study

    def against_random(self, study: Study, controls: int | None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """The draws of random recipes, and the verdict on whether the search's beats them."""
        if MIX not in self.repairs or controls == 0:
            return pd.DataFrame(columns=["repair", "control", "draw", "damage"]), untested()
        mix, rounding = self.repairs[MIX].recipe, self.ladder.rounding

        def shuffled(draws: Draws) -> dict[str, list[Any]]:
            return {RANDOM_RECIPES: list(map(rounding, self.ladder.menu.at_random(mix, draws.count, draws.seed)))}

        trials = {"plain": rounding(), MIX: Trial(rounding(mix), shuffled, direction="fall")}
        evidence = self.judge.weigh(study, trials, controls=controls, baseline="plain", label="Random recipes")
        draws = evidence.draws({"repair": INTACT})
        return draws[["repair", "control", "draw"]].assign(damage=draws["loss"]), judged(evidence.contests)[MIX]

    def _row(self, name: str, scores: Scores, look: int) -> dict[str, float]:
        size = {"mean_bits": self.ladder.menu.mean_bits(self.repairs[name].recipe)}
        agreement = interval_columns("agreement", *rate_interval(scores.hits, scores.trials))
        damage, low, high = after_looks(ratio_interval(scores.loss, scores.count), look)
        return size | interval_columns("damage", damage, max(low, min(float(scores.loss.min()), 0)), high) | agreement

    def _doubt(self, study: Study, intact: Scores) -> Decision | None:
        """Why these scores support no advice at all, if so."""
        has_few_texts = len(set(study.examples)) < _FEWEST_TEXTS and len(study) < _FEWEST_PIECES
        if has_few_texts or (intact.count.sum() < _FEWEST_PREDICTIONS and self.judge.objective != "similarity"):
            needed = f"{_FEWEST_TEXTS} examples" if has_few_texts else f"{_FEWEST_PREDICTIONS} predictions"
            return Decision(reason=f"there is too little data, since at least {needed} must be held out", is_open=True)
        if self.chance is not None:
            accuracy, low, _ = rate_interval(intact["right"], intact.trials)
            if low <= self.chance:
                reason = f"the model's accuracy of {accuracy:.0%} is not shown to beat chance, at {self.chance:.0%}"
                return Decision(reason=reason, is_open=accuracy > self.chance)
        return None

    def _for_size(self, table: pd.DataFrame, scores: Mapping[str, Scores], look: int) -> Decision:
        """The best recipe of that size, if it is shown to beat the best uniform format that is no larger."""
        damage, measure = table["damage"][table["mean_bits"] - _ROUNDING <= self.mean_bits], self.judge.measure
        best, plain = str(damage.idxmin()), str(damage.filter(regex="^all ").idxmin())
        if damage[plain] < measure.floor:
            reason = f"with {plain}, the {measure.name} is under {measure.floor}, which is too little to act on"
            return Decision(reason=reason, is_open=table.at[plain, "damage_high"] >= measure.floor)
        _, _, high = after_looks(ratio_interval(scores[best].loss - scores[plain].loss, scores[best].count), look)
        if best == plain or high < 0:
            return Decision(best)
        return Decision(reason=f"it would take more data to tell whether {best} beats {plain}", is_open=True)


def _for_budget(table: pd.DataFrame, budget: float) -> Decision:
    """The cheapest repair whose whole interval is within the budget."""
    cost = table["mean_bits"] + _SLOW_KERNELS * (table.index == WEIGHTS_ALONE)
    likely = cost[table["damage"] <= budget].sort_values(kind="stable").index
    shown = [name for name in likely if table.at[name, "damage_high"] <= budget]
    if likely.empty:
        return Decision(reason=f"none of the repairs meets the budget of {budget:.2g}")
    if likely[0] == table.index[0] and likely[0] not in shown:
        return Decision(reason="it would take more data to tell whether a repair is needed", is_open=True)
    if not shown:
        return Decision(reason=f"it would take more data to show that {likely[0]} is enough", is_open=True)
    return Decision(shown[0], is_open=shown[0] != likely[0])
