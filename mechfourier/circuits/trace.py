"""`mf.trace`: estimate every unit, patch the top ones, and find the smallest circuit."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechfourier.circuits.estimates import Estimates, estimate
from mechfourier.circuits.pairs import Pairs, lined_up, span_name
from mechfourier.circuits.result import Trace
from mechfourier.circuits.search import recovery_by_size, smallest_enough
from mechfourier.circuits.units import patches, points_of, random_sets, unit_table
from mechfourier.core.edit import Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.stats import ratio_interval
from mechfourier.core.verdicts import ROUNDS
from mechfourier.data import Problems
from mechfourier.study import INTACT, Batch, Draws, Evidence, Numbers, Study, Trial

_FEWEST_TO_SPLIT = 4
_HEADS_SHOWN = 6
_CIRCUIT = "circuit"


def trace(
    model: Any,
    problems: Problems,
    sources: Problems,
    *,
    over: str = "heads",
    positions: Any = "last",
    exact: int = 12,
    layers: Indices | None = None,
    circuit: bool = True,
    controls: int = 19,
    numbers: Numbers = None,
    seed: int = 0,
) -> Trace:
    """Find the heads, neurons or layers that make the difference between each problem's answer and its source's.

    One backward pass estimates every unit, and the top ones are then patched exactly. The smallest circuit is chosen on
    half of the pairs, and scored on the other half against as many random units.

    Args:
        model: A TransformerLens decoder.
        problems: Prompts with their answers, which may be numbers or text.
        sources: For each problem, a prompt that differs from it in one thing, and has another answer.
        over: "heads", "neurons", or "layers" for each layer's attention and MLP.
        positions: One or several of "last", "a", "b", a span's name and indices, each traced by itself; or "all", for
            every token together. "last" is the token that predicts the first at which the two answers differ.
        exact: How many of the top units are really patched, each by itself.
        layers: The layers to trace. By default, all.
        circuit: Whether to search for the circuit too.
        controls: How many random sets it is set against. One verdict needs 19, and they share one pass.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the halves and the controls.
    """
    check_count("exact", exact, 0)
    check_count("controls", controls, 0, ROUNDS[-1])
    study = Study(model, problems, numbers, seed=seed)
    points = points_of(study.parts, over, layers)
    pairs = lined_up(model, problems, sources, positions, numbers, seed)
    units = unit_table(study.parts, over, points, pairs.positions)
    can_split = len(set(map(tuple, pairs.problems.study.token_ids))) >= _FEWEST_TO_SPLIT
    halves = [pairs.take(half.rows) for half in pairs.problems.study.split(share=0.5)] if circuit and can_split else []
    estimates = [estimate(own, points) for own in halves or [pairs]]
    whole = sum(estimates[1:], estimates[0])
    _check_told_apart(study, whole.spreads)

    # A half's own top units are patched too, so that its circuit owes nothing to the other half.
    nominated = [_largest(own.shares().abs(), exact) for own in (whole, estimates[0])]
    alone = _Patcher(pairs, whole, over).weigh({row: units.loc[[row]] for own in nominated for row in own})
    table = units.assign(estimate=whole.shares().numpy(), recovery=_recoveries(alone, nominated[0], len(units)))
    by_size = (
        table[["recovery", "estimate"]].abs().sort_values(["recovery", "estimate"], ascending=False, kind="stable")
    )
    table, notes = table.loc[by_size.index], study.notes
    found = dict.fromkeys([_CIRCUIT, "curve", "test", "draws"], pd.DataFrame())
    if halves and all(own.spreads.sum() > 0 for own in estimates):
        choosing, testing = (_Patcher(*own, over) for own in zip(halves, estimates, strict=True))
        found |= _circuit(_ranked(units, choosing, alone, nominated[1]), units, choosing, testing, controls)
    elif circuit:
        notes = [*notes, "There are too few pairs to choose a circuit on some, and test it on others. Give 16 or more."]
    facts = {"over": over, "positions": pairs.positions, "exact": exact, "controls": controls}
    return Trace(
        table=table.reset_index(drop=True),
        **found,
        attention=_attention(pairs, table.head(_HEADS_SHOWN)) if over == "heads" else pd.DataFrame(),
        sources=_arguments(sources, pairs),
        provenance=study.provenance(**facts, digit=_digit(problems, sources), spread=float(whole.spreads.mean())),
        notes=notes,
    )


class _Patcher:
    """Patches sets of units in some pairs. Its metric is the gap, on the scale where a change is a recovery."""

    def __init__(self, pairs: Pairs, estimates: Estimates, over: str) -> None:
        self.pairs, self.estimates = pairs, estimates
        self.patches = partial(patches, over=over, sources=pairs.sources.study.data, name_of=span_name)

    def weigh(self, conditions: Mapping[Any, pd.DataFrame | Trial], controls: int = 0) -> Evidence:
        spread = float(self.estimates.spreads.mean())

        def follows(logits: Tensor, _targets: Tensor, rows: Tensor) -> Tensor:
            return logits.argmax(-1).cpu() == self.pairs.theirs[rows]

        return self.pairs.problems.study.weigh(
            {name: own if isinstance(own, Trial) else self.patches(own) for name, own in conditions.items()},
            metric=lambda logits, targets, rows: self.pairs.gap(logits, targets, rows) / spread,
            observe={"follow": follows} if _CIRCUIT in conditions else None,
            controls=controls,
            direction="rise",
            label="Patching",
        )


def _check_told_apart(study: Study, spreads: Tensor) -> None:
    mean, low, _ = ratio_interval(spreads, torch.ones_like(spreads))
    if not (mean if math.isnan(low) else low) > 0:
        raise InputError(
            f"{study.parts.name} does not tell these pairs apart: a source raises its own answer's logit over the "
            f"problem's by {mean:.2g} on average, which is not clearly above zero. There is nothing to trace. Check "
            "with mf.evaluate that it can do the task, or give more pairs."
        )


def _digit(problems: Problems, sources: Problems) -> int | None:
    """The place of the digit that is traced, if that is the same in all the pairs."""
    if problems.digit is not None or problems.tokens is not None or not (problems.are_numbers and sources.are_numbers):
        return problems.digit
    pairs = zip(problems.answers, sources.answers, strict=True)
    places = {next(n for n in count() if abs(x) // 10 ** (n + 1) == abs(y) // 10 ** (n + 1)) for x, y in pairs}
    return places.pop() if len(places) == 1 else None


def _largest(values: Tensor, number: int) -> list[int]:
    return values.argsort(descending=True, stable=True)[:number].tolist()


def _change(evidence: Evidence, name: Any, rows: Any = slice(None)) -> float:
    return float((evidence.scores[name]["metric"] - evidence.scores[INTACT]["metric"])[rows].mean())


def _recoveries(alone: Evidence, patched: list[int], size: int) -> pd.Series:
    return pd.Series({row: _change(alone, row) for row in patched}, dtype=float).reindex(range(size))


def _ranked(units: pd.DataFrame, choosing: _Patcher, alone: Evidence, patched: list[int]) -> pd.DataFrame:
    """The units that help on the choosing half, best first. Those that were patched go by what that did there."""
    exact = {row: _change(alone, row, choosing.pairs.problems.study.rows) for row in patched}
    shares = choosing.estimates.shares()
    first = sorted((row for row in exact if exact[row] > 0), key=exact.__getitem__, reverse=True)
    return units.loc[first + [row for row in _largest(shares, int((shares > 0).sum())) if row not in exact]]


def _circuit(
    ranked: pd.DataFrame, units: pd.DataFrame, choosing: _Patcher, testing: _Patcher, controls: int
) -> dict[str, pd.DataFrame]:
    def recoveries(sizes: list[int]) -> list[float]:
        evidence = choosing.weigh({size: ranked.head(size) for size in sizes})
        return [_change(evidence, size) for size in sizes]

    def random_units(draws: Draws) -> dict[str, list[Any]]:
        return {"units": [testing.patches(own) for own in random_sets(units, chosen, draws)]}

    if ranked.empty:
        return {}
    curve = recovery_by_size(recoveries, len(ranked))
    chosen = ranked.head(smallest_enough(curve) or max(curve, key=curve.__getitem__))
    evidence = testing.weigh({_CIRCUIT: Trial(testing.patches(chosen), random_units)}, controls)
    names = {f"metric_change{end}": f"recovery{end}" for end in ("", "_low", "_high")}
    draws = evidence.draws().reindex(columns=["control", "draw", "metric_change"]).rename(columns=names)
    test = evidence.table()[1:][[*names, "draws", "p_value", "q_value", "verdict"]].rename(columns=names)
    test = test.reset_index(drop=True).assign(
        size=len(chosen),
        pairs=len(testing.pairs),
        follow=float(evidence.scores[_CIRCUIT]["follow"].mean()),
        control_recovery=draws.loc[draws["control"] != "real", "recovery"].mean(),
    )
    sizes = pd.DataFrame({"size": curve.keys(), "recovery": curve.values()})
    return {_CIRCUIT: chosen.reset_index(drop=True), "curve": sizes, "test": test, "draws": draws}


def _attention(pairs: Pairs, heads: pd.DataFrame) -> pd.DataFrame:
    """Each head's pattern in the first problem, from the last token of its position."""
    first, spans = pairs.problems.study.take([0]), pairs.problems.spans
    queries = [spans[position][0][1] - 1 for position in heads["position"]]
    points = [Point("pattern", layer) for layer in heads["layer"]]

    def rows(batch: Batch) -> Tensor:
        places = zip(points, queries, heads["unit"], strict=True)
        return torch.stack([batch[point][query, head].cpu() for point, query, head in places])

    patterns = first.total(rows, sites=list(dict.fromkeys(points)), positions="all", label="Attention")
    parts, ids = first.parts, first.token_ids[0]
    tokens = [parts.tokenizer.decode([token]) if parts.has_tokenizer else str(token) for token in ids]
    table = heads[["layer", "unit", "position"]].merge(pd.DataFrame({"key": range(len(ids)), "token": tokens}), "cross")
    return table.assign(attention=patterns.flatten().numpy())


def _arguments(sources: Problems, pairs: Pairs) -> dict[str, Any]:
    named = [position for position in pairs.positions if isinstance(position, str) and position not in ("last", "all")]
    return asdict(sources) | {"operands": sources.operands, "spans": {name: sources.span(name) for name in named}}
