"""`mf.trace`: estimate every unit, patch the top ones, and find the smallest circuit."""

import math
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechfourier.circuits.estimates import estimate
from mechfourier.circuits.pairs import Pairs, lined_up
from mechfourier.circuits.patching import patch_each
from mechfourier.circuits.result import Trace
from mechfourier.circuits.search import recovery_by_size, smallest_enough
from mechfourier.circuits.units import UNIT, patches_in, points_of, random_sets, unit_table
from mechfourier.core.edit import Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.stats import ratio_interval
from mechfourier.core.verdicts import ROUNDS
from mechfourier.data import Problems
from mechfourier.study import Batch, Draws, Numbers, Study, Trial

_FEWEST_TO_SPLIT = 4
_HEADS_SHOWN = 6
_CIRCUIT = "circuit"
_TOO_FEW = "There are too few pairs to choose a circuit on some, and test it on others. Give 16 or more."


def trace(
    model: Any,
    problems: Problems,
    sources: Problems,
    *,
    over: str = "heads",
    positions: Any = "last",
    exact: int = 12,
    layers: Indices | None = None,
    period: float | None = None,
    circuit: bool = True,
    hold_out: bool = True,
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
        period: Trace only this wave of the numbers' logits, as the lens reads it, in place of the whole gap.
        circuit: Whether to search for the circuit too.
        hold_out: False chooses the circuit on all the pairs, and leaves it to you to test on others.
        controls: How many random sets it is set against. One verdict needs 19, and they share one pass.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the halves and the controls.
    """
    check_count("exact", exact, 0)
    check_count("controls", controls, 0, ROUNDS[-1])
    study = Study(model, problems, numbers, seed=seed)
    points = points_of(study.parts, over, layers)
    pairs = lined_up(model, problems, sources, positions, numbers, seed, period)
    units = unit_table(study.parts, over, points, pairs.positions)
    can_split = len(set(map(tuple, pairs.problems.study.token_ids))) >= _FEWEST_TO_SPLIT
    halves = [pairs]
    if circuit and hold_out and can_split:
        halves = [pairs.take(half.rows) for half in pairs.problems.study.split(share=0.5)]
    found, notes = dict.fromkeys([_CIRCUIT, "curve", "test", "draws"], pd.DataFrame()), study.notes
    with study.reusing():
        estimates = [estimate(own, points) for own in halves]
        whole = sum(estimates[1:], estimates[0])
        _check_told_apart(study, whole.spreads)

        # A half's own top units are patched too, so that its circuit owes nothing to the other half.
        top, first = (_largest(own.shares().abs(), exact) for own in (whole, estimates[0]))
        gains = [
            _gains(own, over, units.loc[rows].drop_duplicates())
            for own, rows in zip(halves, [top + first, top], strict=False)
        ]
        if circuit and can_split and all(own.spreads.sum() > 0 for own in estimates):
            found |= _circuit(units.loc[_ranked(estimates[0].shares(), gains[0][first])], units, over, halves, controls)
        elif circuit:
            notes = [*notes, _TOO_FEW]
    recovery = pd.concat(gains, axis=1).sum(axis=1)[top] / float(whole.spreads.sum())
    table = units.assign(estimate=whole.shares().numpy(), recovery=recovery)
    table = table.sort_values(["recovery", "estimate"], key=abs, ascending=False, kind="stable")
    facts = {"over": over, "positions": pairs.positions, "period": period, "exact": exact, "controls": controls}
    return Trace(
        table=table.reset_index(drop=True),
        **found,
        attention=_attention(pairs, table.head(_HEADS_SHOWN)) if over == "heads" else pd.DataFrame(),
        sources=_arguments(sources, pairs),
        provenance=study.provenance(**facts, digit=_digit(problems, sources), spread=float(whole.spreads.mean())),
        notes=notes,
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


def _gains(pairs: Pairs, over: str, units: pd.DataFrame) -> pd.Series:
    """What each unit, patched alone, adds to the gaps of all these pairs."""
    if units.empty:
        return pd.Series(dtype=float)
    patched = patch_each(pairs, {row: patches_in(pairs, over, units.loc[[row]]) for row in units.index})
    return pd.Series({row: float(patched.gains(row).sum()) for row in units.index})


def _ranked(shares: Tensor, exact: pd.Series) -> list[int]:
    """The units that help, best first. Those that were patched go by what that did."""
    first = exact[exact > 0].sort_values(ascending=False, kind="stable").index
    return [*first, *pd.Index(_largest(shares, int((shares > 0).sum()))).difference(exact.index, sort=False)]


def _circuit(
    ranked: pd.DataFrame, units: pd.DataFrame, over: str, halves: list[Pairs], controls: int
) -> dict[str, pd.DataFrame]:
    (choosing, *testing), patches = halves, partial(patches_in, halves[0], over)

    def recoveries(sizes: list[int]) -> list[float]:
        patched = patch_each(choosing, {size: patches(ranked.head(size)) for size in sizes})
        return [patched.recovery(size)["recovery"] for size in sizes]

    def random_units(draws: Draws) -> dict[str, list[Any]]:
        return {"units": list(map(patches, random_sets(units, chosen, draws)))}

    if ranked.empty:
        return {}
    curve = recovery_by_size(recoveries, len(ranked))
    chosen = ranked.head(smallest_enough(curve) or max(curve, key=curve.__getitem__)).reset_index(drop=True)
    found = {_CIRCUIT: chosen, "curve": pd.DataFrame({"size": curve.keys(), "recovery": curve.values()})}
    if not testing:
        return found
    patched = patch_each(testing[0], {_CIRCUIT: Trial(patches(chosen), random_units)}, controls)
    test = pd.DataFrame([{"size": len(chosen), **patched.test(_CIRCUIT)}])
    return found | {"test": test, "draws": patched.draws()}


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
    table = heads[UNIT].merge(pd.DataFrame({"key": range(len(ids)), "token": tokens}), "cross")
    return table.assign(attention=patterns.flatten().numpy())


def _arguments(sources: Problems, pairs: Pairs) -> dict[str, Any]:
    named = [position for position in pairs.positions if isinstance(position, str) and position not in ("last", "all")]
    return asdict(sources) | {"operands": sources.operands, "spans": {name: sources.span(name) for name in named}}
