"""`fit_planes`."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import SITES, Indices, as_positions, listed_positions
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.result import provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.answers import ProblemSet
from mechfourier.fourier.hidden.operands import LAST_DIGIT_NOTE
from mechfourier.fourier.hidden.planes import quantities
from mechfourier.fourier.hidden.planes.quantities import Quantity, QuantityLike, quantity_of
from mechfourier.fourier.hidden.planes.regression import States, Target, fit_layers
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.planes.scan import MOST_FOUND, MOST_SCANNED_ROWS, scan_periods
from mechfourier.fourier.hidden.waves import (
    Periods,
    Waves,
    as_periods,
    centred,
    named,
    unexplained,
    with_frequencies,
)
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of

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

    The fit is scored on operand pairs that were held out of it, and then made again on all the problems. Test its
    `remove` and `steer` on other problems. Several hundred problems are needed for a model of ordinary width.

    Args:
        model: A TransformerLens decoder.
        problems: The problems whose states are fitted. For a tokenizer that writes digit by digit, use
            `problems.at_digit(0)`.
        of: The number: "answer" (the whole of it, also after `at_digit`), "a", "b", "a + b", "a - b", a function of
            (a, b), or one value for each problem.
        periods: The periods to fit. By default they are found, by a scan against shuffled values.
        site: Where to read the states: any one of the sites that `Intervention` lists.
        layers: The layers to fit, each by itself. By default, all.
        position: The token to read: "last", "a", "b", or an index.
        decoy: A second number to fit in the same states, given as `of` is, or None. By default the answer gets a - b,
            or a + b if it is itself a - b. Periods at which the decoy follows from the real number are left out.
        controls: How many times the values are shuffled.
        numbers: The number space whose spelling the prompts use.
        seed: Fixes the held-out problems and the shuffles.
    """
    backend, draws, where = backend_of(model), Draws(controls, seed), as_positions(position)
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
    known, held_out = quantities.split(problems, where, seed)
    states = States(dataset, points, where, known, held_out)

    scan = pd.DataFrame()
    if waves is None:
        sample = replace(real, values=real.values[known[:MOST_SCANNED_ROWS]])
        scan = scan_periods((own[:MOST_SCANNED_ROWS] for own in states.known.values()), sample, draws, circle)
        waves = Waves(tuple(scan["period"][scan["found"]]), real.whole)
    targets = [Target(real, waves, draws)]
    if other is not None and (own := _decoy_waves(other, waves, real)).periods:
        targets.append(Target(other, own, draws))
    fits = list(fit_layers(states, targets))

    notes = list(dataset.notes)
    if periods is None and len(waves.periods) == MOST_FOUND:
        notes.append(f"The scan stops at the {MOST_FOUND} periods that are read best. `scan` shows any others.")
    if where in ("a", "b") and dataset.spelling.by_digit:
        notes.append(LAST_DIGIT_NOTE)
    facts = {"held_out": len(states.scored_rows), "site": site, "position": where, "digit": problems.digit}
    shared: dict[str, Any] = {
        "site": site,
        "position": where,
        "digit": problems.digit,
        "circle": circle,
        "layers": tuple(map(backend.depth, points)),
        "means": torch.stack([mean for mean, _ in fits]),
        "fitted": quantities.checksums(problems).unique(),
        "targets": torch.tensor(problems.targets).unique(),
    }
    results = []
    for place, target in enumerate(targets):
        own_facts = {"of": target.quantity.name, "periods": target.waves.periods, "controls": controls, "seed": seed}
        fields = target.fields([own[place] for _, own in fits], shared["layers"], states.scored_rows)
        fields["table"] = with_frequencies(fields["table"], circle)
        results.append(
            Planes(
                **shared,
                **fields,
                provenance=provenance(**dataset.facts(), **facts, **own_facts, first_prompt=dataset.prompts[0]),
                notes=notes + _notes_on(target.waves, target.quantity),
            )
        )
    return replace(results[0], scan=with_frequencies(scan, circle), decoy=results[1] if len(results) > 1 else None)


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
