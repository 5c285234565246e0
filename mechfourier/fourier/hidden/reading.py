"""When a quantity counts as read from a state: on unseen problems, beyond the tokens, and beyond a scrambled order.

An untrained network passes on whatever is linear in its prompt's tokens and in their commonest pairs, and a state that
names a value gives any function of it. Neither is a finding.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.stats import LEVEL, ratio_interval
from mechfourier.core.verdicts import check_controls
from mechfourier.fourier.hidden.waves import PENALTY, Waves, centred

SCRAMBLES = 19
"""The fewest scrambled orders that can give a p-value of 0.05."""
READABLE = 0.5
"""A reading must explain this share of what the prompt's tokens leave unexplained."""
_LEAST_GAIN = 0.05  # Where the tokens leave next to nothing, half of that is no finding.
_FOLDS = 10
_TOKEN_PENALTIES = (1e-4, 0.1, 1.0, 10.0)
_MOST_TOKEN_FEATURES = 4000
_COMMON, _FEWEST_COMMON = 0.03, 10  # A pair of tokens is common in this share of the prompts, and in this many.

GLOSSARY = {
    "readable": (
        "verdict",
        "Whether it is read far better than from the tokens, and better than in a scrambled order.",
    ),
    "gain": ("change", "How much better it is read from the state than from the prompt's tokens."),
    "p_value": ("p_value", "How often a scrambled order of the values stands out as much, anywhere in this table."),
}

Prompts = Sequence[Sequence[int]]
"""Each prompt's token ids, up to the position that is read."""


class Folds(NamedTuple):
    """The `group` of each row, and the `rows` that are held out at a time. A group is never parted."""

    group: Int[Tensor, " row"]
    rows: list[Tensor]

    @classmethod
    def of(cls, keys: Iterable[Hashable], generator: torch.Generator) -> "Folds":
        """Rows with the same key make a group."""
        group = torch.tensor(pd.Series(list(keys)).factorize()[0])
        fold = (torch.randperm(int(group.max()) + 1, generator=generator) % _FOLDS)[group]
        return cls(group, [(fold == number).nonzero()[:, 0] for number in fold.unique()])


class Ridge:
    """Ridge regression on some features, for any targets and penalty, from one decomposition."""

    def __init__(self, features: Float[Tensor, "row feature"]) -> None:
        x = centred(features.double())
        is_wide = x.shape[1] > len(x)
        power, axes = torch.linalg.eigh(x @ x.T if is_wide else x.T @ x)
        real = power > 1e-12 * features.double().square().sum()  # The rest is the rounding of single precision.
        self._power, self._mean_power = power[real], power.sum() / max(x.shape[1], 1)
        self._axes = axes[:, real] if is_wide else x @ axes[:, real] / self._power.sqrt()

    def without(self, folds: Sequence[Tensor], penalty: float = PENALTY) -> "HeldOut":
        """The fits that each leave out one fold. The penalty is a share of the mean eigenvalue of XᵀX."""
        shrunk = self._axes * (self._power / (self._power + penalty * self._mean_power)).sqrt()
        intercept = shrunk.new_full([len(shrunk), 1], len(shrunk) ** -0.5)
        return HeldOut(torch.cat([shrunk, intercept], dim=1), folds)


class HeldOut:
    """Cross-validation without refitting: a fold's misses are (I − H)⁻¹ of its residuals, with H its own hat matrix."""

    def __init__(self, root_of_hat: Float[Tensor, "row rank"], folds: Sequence[Tensor]) -> None:
        self._root = root_of_hat
        hats = [(rows, root_of_hat[rows] @ root_of_hat[rows].T) for rows in folds]
        self._inverses = [(rows, torch.linalg.inv(torch.eye(len(rows)) - hat)) for rows, hat in hats]

    def misses(self, targets: Float[Tensor, "*batch row target"]) -> Float[Tensor, "*batch row target"]:
        """Each target less its prediction by the fit that never saw that row's fold."""
        misses = targets.mT - targets.mT @ self._root @ self._root.T
        for rows, inverse in self._inverses:
            misses[..., rows] = misses[..., rows] @ inverse
        return misses.mT


def token_facts(prompt: Sequence[int]) -> set[Hashable]:
    """Each token by itself, at its place from the start, and at its place from the end."""
    return {*prompt, *enumerate(prompt), *enumerate(prompt, -len(prompt))}


class Tokens:
    """What a linear fit on the prompts' one-hot tokens gives, with no model at all."""

    def __init__(self, prompts: Prompts) -> None:
        facts = [token_facts(prompt) for prompt in prompts]
        counts = Counter(fact for own in facts for fact in own)
        shared = [fact for fact, count in counts.most_common() if 1 < count < len(prompts)]
        columns = {fact: column for column, fact in enumerate(shared[:_MOST_TOKEN_FEATURES])}
        one_hot = torch.zeros(len(prompts), len(columns))
        for row, own in zip(one_hot, facts, strict=True):
            row[[columns[fact] for fact in own if fact in columns]] = 1
        self.prompts, self.are_shared = prompts, bool(columns)
        self._ridges = [Ridge(one_hot)]
        if (pairs := _common_pairs(one_hot)).numel():
            self._ridges.append(Ridge(torch.cat([one_hot, pairs], dim=1)))

    def fits(self, folds: Sequence[Tensor]) -> Iterator[HeldOut]:
        """With several penalties, and with the common pairs of tokens or without. A reading has to beat the best."""
        return (ridge.without(folds, penalty) for ridge in self._ridges for penalty in _TOKEN_PENALTIES)


def _common_pairs(one_hot: Float[Tensor, "row fact"]) -> Float[Tensor, "row pair"]:
    """A wide untrained network tells these apart, such as the 16 pairs of tens digits of operands from 10 to 49."""
    least = max(_COMMON * len(one_hot), _FEWEST_COMMON)
    common = one_hot[:, one_hot.sum(0) >= least]
    common = common.unique(dim=1) if common.numel() else common
    first, second = ((common.T @ common).triu(1) >= least).nonzero()[:_MOST_TOKEN_FEATURES].T
    return common[:, first] * common[:, second]


def one_fact_decides(facts: Sequence[set[Hashable]], values: Sequence[float]) -> bool:
    """Whether every row has a fact, such as a token at a place, that only ever comes with that row's value."""
    seen_with = defaultdict(set)
    for own, value in zip(facts, values, strict=True):
        for fact in own:
            seen_with[fact].add(value)
    return all(any(len(seen_with[fact]) == 1 for fact in own) for own in facts)


def scramble_count(controls: int | None) -> int:
    """One test covers a whole table, so the fewest scrambles that can decide it are enough."""
    check_controls(controls)
    return SCRAMBLES if controls is None else controls


def scrambles(size: int, count: int, generator: torch.Generator) -> Int[Tensor, "order value"]:
    """Some values' own order, and then `count` random ones."""
    return torch.stack([torch.arange(size), *(torch.randperm(size, generator=generator) for _ in range(count))])


def p_values(scores: Float[Tensor, "order *condition"]) -> Float[Tensor, "*condition"]:
    """How often a scrambled order stands out as much as the real one, which is first, in any condition at all.

    So the chance of any false finding in a whole table is at most the level. A score below 0 says only that nothing
    is read, and counts as 0.
    """
    if len(scores) == 1 or not scores.numel():
        return torch.full_like(scores[0], math.nan)
    floored = scores.nan_to_num().clamp(min=0)
    excess = floored - floored.mean(0)
    as_much = excess[1:].flatten(1).amax(1) >= excess[0][..., None] - 1e-9
    return (1 + as_much.sum(-1)).to(scores) / len(scores)


def is_undecided(p_value: Any, facts: Mapping[str, Any]) -> Any:
    """Whether no scrambled order did as much, in a result with this provenance, but too few were drawn to tell."""
    return (p_value > LEVEL) & (p_value <= 1 / (1 + facts.get("controls", SCRAMBLES)) + 1e-9)


def beyond_tokens(table: pd.DataFrame, score: str) -> pd.Series:
    """Which rows have a `gain` over the tokens' score that is both large and sure."""
    needed = (READABLE * (1 - table[f"token_{score}"])).clip(lower=_LEAST_GAIN)
    return (table["gain"] >= needed) & (table["gain_low"] > 0)


def judged(table: pd.DataFrame, score: str) -> pd.DataFrame:
    """The table with its column `readable`."""
    return table.assign(readable=beyond_tokens(table, score) & ~(table["p_value"] > LEVEL))


def best_rows(table: pd.DataFrame, by: str, score: str) -> pd.DataFrame:
    """For each value of a column, the row with the best score. A readable row comes before any other."""
    return table.sort_values(["readable", score], ascending=False).drop_duplicates(by).sort_values(by)


def failures(table: pd.DataFrame, score: str, facts: Mapping[str, Any]) -> Iterator[tuple[Hashable, pd.DataFrame]]:
    """The rows that are not readable, by the reason, which is the end of a sentence."""
    failed = table[~table["readable"]]
    reasons = pd.Series("cannot be read", failed.index)
    high = failed[score] >= READABLE
    reasons[high & (failed["p_value"] > LEVEL)] = "can be read, but no better than in a scrambled order of the values"
    reasons[high & is_undecided(failed["p_value"], facts)] = "can be read, but too few orders were scrambled to decide"
    reasons[high & (failed[f"token_{score}"] > 0) & ~(failed["p_value"] > LEVEL)] = (
        "can be read, but not clearly better than from the prompt's own tokens"
    )
    return iter(failed.groupby(reasons))


class WaveScore:
    """Scores held-out readings of some waves, period by period, beside the tokens' reading of them.

    Args:
        scored: The rows that count. All rows take part in the fits.
    """

    def __init__(
        self, waves: Waves, values: Float[Tensor, " row"], tokens: Tokens, folds: Folds, scored: Tensor | slice
    ) -> None:
        self.features, self._waves, self._scored = waves(values), waves, scored
        self._group = folds.group[scored].unique(return_inverse=True)[1]
        self._variance = self._squares(centred(self.features[scored]))
        rivals = torch.stack([self._variance, *(self._errors(fit) for fit in tokens.fits(folds.rows))])
        self._token_errors = rivals.take_along_dim(rivals.sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0]

    def rows(self, fit: HeldOut) -> Iterator[dict[str, float]]:
        """For each period, the R² of a fit and its gain over the tokens', with their intervals."""
        parts = zip(self._waves.periods, self._errors(fit).T, self._token_errors.T, self._variance.T, strict=True)
        for period, errors, token_errors, variance in parts:
            variance = variance if variance.sum() > 1e-6 else variance * math.nan
            r2, low, high = ratio_interval(variance - errors, variance)
            gain = ratio_interval(token_errors - errors, variance)
            row = {"period": period, "r2": r2, "r2_low": low, "r2_high": min(high, 1.0), "token_r2": r2 - gain[0]}
            yield row | dict(zip(("gain", "gain_low", "gain_high"), gain, strict=True))

    def _errors(self, fit: HeldOut) -> Float[Tensor, "group period"]:
        return self._squares(fit.misses(self.features)[self._scored])

    def _squares(self, by_row: Float[Tensor, "row wave"]) -> Float[Tensor, "group period"]:
        """Rows of one group are not independent, so the intervals are over the groups' totals."""
        squares = self._waves.by_period(by_row.square())
        return squares.new_zeros(int(self._group.max()) + 1, squares.shape[1]).index_add(0, self._group, squares)
