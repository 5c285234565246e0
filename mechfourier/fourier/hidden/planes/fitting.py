"""`fit_planes`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import SITES, Indices, Point, Positions, as_positions, listed_positions
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.result import provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.hidden.planes import quantities
from mechfourier.fourier.hidden.planes.quantities import Quantity, QuantityLike, quantity_of
from mechfourier.fourier.hidden.planes.regression import Sample, Target
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.planes.scan import MOST_FOUND, MOST_SCANNED_ROWS, scan_periods
from mechfourier.fourier.hidden.reading import Folds, Ridge, Tokens
from mechfourier.fourier.hidden.waves import (
    Periods,
    Sums,
    Waves,
    as_periods,
    centred,
    named,
    unexplained,
    with_frequencies,
)
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of

_FEWEST_PROBLEMS = 12
_MOST_KEPT = 3000  # The states of any further problems are only added to sums, so that memory stays flat.
_MOST_BYTES = 4 * 2**30
_DISTINCT = 0.05  # Waves with less variance of their own than this cannot be told from the others.


def fit_planes(
    model: Any,
    problems: Problems,
    *,
    of: QuantityLike = "answer",
    periods: Periods | None = None,
    site: str = "resid",
    layers: Indices | None = None,
    position: str | int = "last",
    decoy: QuantityLike | None = "auto",
    controls: int = DRAWS,
    numbers: Numbers = None,
    seed: int = 0,
) -> Planes:
    """Find where the hidden state holds the cosine and sine of a number, for each period. It suits any tokenizer.

    A period is readable if the state gives it on held-out problems, far better than a linear fit on the prompt's own
    tokens does, and better than the same values in a scrambled order. The planes are then fitted on all the problems.
    Test their `remove` and `steer` on others. Several hundred problems are needed for a model of ordinary width.

    Args:
        model: A TransformerLens decoder.
        problems: The problems whose states are fitted. For a tokenizer that writes digit by digit, use
            `problems.at_digit(0)`.
        of: The number: "answer" (the whole of it, also after `at_digit`), "a", "b", "a + b", "a - b", a function of
            (a, b), or one value for each problem.
        periods: The periods to fit. By default they are found, by a scan of 70% of the problems, and
            scored on the rest.
        site: Where to read the states: any one of the sites that `Intervention` lists.
        layers: The layers to fit, each by itself. By default, all.
        position: The token to read: "last", "a", "b", or an index.
        decoy: A second number to fit in the same states, given as `of` is, or None. By default the answer gets a - b,
            or a + b if it is itself a - b. Periods at which the decoy follows from the real number are left out.
        controls: How many scrambled orders of the values the real one is ranked among.
        numbers: The number space whose spelling the prompts use.
        seed: Fixes the held-out problems and the scrambled orders.
    """
    backend, where = backend_of(model), as_positions(position)
    Draws(controls, seed)
    check_choice("site", site, SITES)
    if where == "all" or len(listed_positions(where)) > 1:
        raise InputError(f"position={position!r} must be one token: 'last', 'a', 'b', or an index.")
    if periods is None and controls < DRAWS:
        raise InputError(f"Finding periods needs controls={DRAWS} or more. With fewer, give periods=.")
    dataset, points = ProblemSet(backend, problems, numbers), backend.points([site], layers)
    backend.tap(points[0])
    real = quantity_of(problems, of, "of")
    other = _decoy(problems, real, decoy)
    waves = None if periods is None else _varying(Waves(as_periods(periods), real.whole), real)
    circle = _circle(dataset.spelling, of, waves)
    if (count := len(set(quantities.questions(problems)))) < _FEWEST_PROBLEMS:
        raise InputError(f"Fitting planes needs {_FEWEST_PROBLEMS} different problems, and there are {count}.")

    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(problems), generator=generator).tolist()
    kept, further = order[:_MOST_KEPT], order[_MOST_KEPT:]
    _check_memory(backend, points, further)
    (place,) = listed_positions(where)
    prompts = [dataset.rows[row][: dataset.index_of(place, row) + 1] for row in kept]
    states = dataset.take(kept).total(lambda b: Tally(rows=_read(b, points)), "Planes", positions=where).rows

    scan, scored = pd.DataFrame(), torch.arange(len(kept))
    if waves is None:
        folds = Folds.of(quantities.questions(problems[kept]), generator).rows
        scored, choosing = torch.cat(folds[:3]).sort().values, torch.cat(folds[3:])[:MOST_SCANNED_ROWS]
        own = replace(real, values=real.values[kept][choosing])
        layers_ = (states[point][choosing] for point in points)
        scan = scan_periods(layers_, [prompts[row] for row in choosing], own, controls, generator, circle)
        waves = Waves(tuple(scan["period"][scan["found"]]), real.whole)
    sample = Sample(kept, Tokens(prompts), scored)

    def target(quantity: Quantity, own: Waves) -> Target:
        keys = quantities.held_out_together(problems[kept], prompts, quantity.values[kept].tolist())
        return Target(quantity, own, sample, keys, controls, seed)

    targets = [target(real, waves)]
    if other is not None and (of_decoy := _decoy_waves(other, waves, real)).periods:
        targets.append(target(other, of_decoy))
    features, sizes = torch.cat([own.features for own in targets], dim=1), [own.features.shape[1] for own in targets]
    rest = _sums(dataset, further, points, where, features)
    means, fits = [], {}
    for point in points:
        sums, ridge = Sums.of(states[point], features[kept]), Ridge(states[point])
        sums = sums + rest[point] if further else sums
        parts = zip(targets, sums.covariation.split(sizes, 1), sums.ridge().split(sizes, 1), strict=True)
        fits[backend.depth(point)] = [own.fit(ridge, *regression) for own, *regression in parts]
        means.append(sums.mean)

    notes = list(dataset.notes)
    if periods is None and len(waves.periods) == MOST_FOUND:
        notes.append(f"The scan stops at the {MOST_FOUND} periods that are read best. `scan` shows any others.")
    facts = {"held_out": len(scored), "site": site, "position": where, "digit": problems.digit}
    shared: dict[str, Any] = {
        "site": site,
        "position": where,
        "digit": problems.digit,
        "circle": circle,
        "layers": tuple(map(backend.depth, points)),
        "means": torch.stack(means),
        "fitted": quantities.checksums(problems).unique(),
        "targets": torch.tensor(problems.targets).unique(),
    }
    results = []
    for number, own in enumerate(targets):
        own_facts = {"of": own.quantity.name, "periods": own.waves.periods, "controls": controls, "seed": seed}
        found = own.fields({layer: of_layer[number] for layer, of_layer in fits.items()})
        found["table"] = with_frequencies(found["table"], circle)
        results.append(
            Planes(
                **shared,
                **found,
                provenance=provenance(**dataset.facts(), **facts, **own_facts, first_prompt=dataset.prompts[0]),
                notes=notes + _notes_on(own.waves, own.quantity),
            )
        )
    return replace(results[0], scan=with_frequencies(scan, circle), decoy=results[1] if len(results) > 1 else None)


def _read(batch: PromptBatch, points: Sequence[Point]) -> dict[Point, Tensor]:
    return {point: x.flatten(1) for point, x in batch.run(points=points, logits=False).states.items()}


def _sums(
    dataset: ProblemSet, rows: list[int], points: Sequence[Point], position: Positions, features: Tensor
) -> dict[Point, Sums]:
    if not rows:
        return {}

    def work(batch: PromptBatch) -> Tally:
        columns, tally = features[[rows[row] for row in batch.rows]], Tally()
        for point, states in _read(batch, points).items():
            tally.sums |= {(point, name): value for name, value in vars(Sums.of(states, columns)).items()}
        return tally

    sums = dataset.take(rows).total(work, "Planes", positions=position).sums
    return {point: Sums(*(sums[point, field.name] for field in fields(Sums))) for point in points}


def _check_memory(backend: Any, points: Sequence[Point], further: list[int]) -> None:
    width = backend.units(points[0]) if points[0].site == "neuron" else backend.d_model
    if further and (needed := 8 * width**2 * len(points)) > _MOST_BYTES:
        raise InputError(
            f"Sums over so many problems would take {needed / 2**30:.0f} GB for these {len(points)} layers. "
            f"Give fewer layers=, or at most {_MOST_KEPT:,} problems."
        )


def _circle(spelling: Spelling, of: QuantityLike, waves: Waves | None) -> int | None:
    """The size of a modular model's circle, if the number is made of its residues and the waves close round it."""
    size = len(spelling.values)
    closes = waves is None or all(abs(size / period - round(size / period)) < 1e-6 for period in waves.periods)
    return size if spelling.ids and isinstance(of, str) and closes else None


def _decoy(problems: Problems, real: Quantity, given: QuantityLike | None) -> Quantity | None:
    if isinstance(given, str) and given == "auto":
        return quantities.usual_decoy(problems, real)
    decoy = None if given is None else quantity_of(problems, given, "decoy")
    if decoy is not None and decoy.values.equal(real.values):
        raise InputError("decoy= is the same number as of=. Give another, or None.")
    return decoy


def _own_share(waves: Waves, values: Tensor, others: Tensor) -> Float[Tensor, " period"]:
    """The share of each period's variance that other waves do not explain. It is NaN where there is no variance."""
    features = waves(values)
    return 1 - waves.r2(features, features - unexplained(features, others))


def _varying(waves: Waves, quantity: Quantity) -> Waves:
    features = waves(quantity.values)
    for period, r2 in zip(waves.periods, waves.r2(features, features), strict=True):
        if r2.isnan():
            raise InputError(f"The waves of period {period:g} are the same in every problem. Leave that period out.")
    return waves


def _decoy_waves(decoy: Quantity, waves: Waves, real: Quantity) -> Waves:
    """The same periods, but for those that the real number decides: a + b and a - b have the same parity."""
    shares = _own_share(Waves(waves.periods, decoy.whole), decoy.values, waves(real.values))
    return Waves(tuple(period for period, own in zip(waves.periods, shares, strict=True) if own > 0.5), decoy.whole)


def _notes_on(waves: Waves, quantity: Quantity) -> list[str]:
    notes, features, blurred = [], waves(quantity.values), []
    for period in waves.periods:
        others = features[:, waves.columns([other for other in waves.periods if other != period])]
        if _own_share(Waves((period,), waves.whole), quantity.values, others) < _DISTINCT:
            blurred.append(period)
    if blurred:
        notes.append(
            f"Over these values, the waves of periods {named(blurred)} nearly follow from the other periods' waves. "
            "The planes can be turned together, but each alone means little."
        )
    residues = len(features.round(decimals=9).unique(dim=0)) if waves.periods else 0
    if residues > 3 and torch.linalg.matrix_rank(centred(features), atol=1e-6) == residues - 1:
        notes.append(
            f"Together these periods span every function of {residues} remainders. Success with all of them shows "
            "where the remainder is held, and not that it is made of waves."
        )
    return notes
