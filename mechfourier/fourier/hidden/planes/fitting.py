"""`fit_planes`."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.edit import SITES, Indices, Point, Positions
from mechfourier.core.errors import InputError, check_choice
from mechfourier.data import Problems
from mechfourier.fourier.arguments import one_position
from mechfourier.fourier.hidden.planes.quantities import (
    Quantity,
    QuantityLike,
    checksums,
    decoy_of,
    numbered,
    quantity_of,
    questions,
)
from mechfourier.fourier.hidden.planes.regression import Sample, Target, own_share
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.planes.scan import MOST_FOUND, scan_periods
from mechfourier.fourier.hidden.reading import SCRAMBLES, Ridge, Tokens, scramble_count
from mechfourier.fourier.hidden.waves import Waves, as_periods, moments, ridge_of, with_frequencies
from mechfourier.fourier.space import Periods
from mechfourier.study import Batch, Numbers, Spelling, Study

_FEWEST_PROBLEMS = 12
_MOST_KEPT = 3000  # The states of any further problems are only added to sums, so that memory stays flat.
_MOST_SCANNED = 1000
_MOST_BYTES = 4 * 2**30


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
    controls: int | None = None,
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
        periods: The periods to fit. By default a scan finds them on 70% of the problems, and the rest score them.
        site: Where to read the states: any one of the sites that `Intervention` lists.
        layers: The layers to fit, each by itself. By default, all.
        position: The token to read: "last", "a", "b", or an index.
        decoy: A second number to fit in the same states, given as `of` is, or None. By default the answer gets a - b,
            or a + b if it is itself a - b. Periods at which the decoy follows from the real number are left out.
        controls: How many scrambled orders of the values the real one is ranked among. By default, 19.
        numbers: The number space whose spelling the prompts use.
        seed: Fixes the held-out problems and the scrambled orders.
    """
    problems = numbered(model, problems, numbers)
    study, count = Study(model, problems, numbers, seed=seed), scramble_count(controls)
    where = one_position("position", position)
    check_choice("site", site, SITES)
    if periods is None and count < SCRAMBLES:
        raise InputError(f"Finding periods needs controls={SCRAMBLES} or more. With fewer, give periods=.")
    if (distinct := len(set(questions(problems)))) < _FEWEST_PROBLEMS:
        raise InputError(f"Fitting planes needs {_FEWEST_PROBLEMS} different problems, and there are {distinct}.")
    real = quantity_of(problems, of, "of")
    other = decoy_of(problems, real, decoy)
    waves = None if periods is None else _varying(Waves(as_periods(periods), real.whole), real)
    circle, points = _circle(study.numbers, of, waves), study.parts.points([site], layers)
    kept, further = _bounded(study, points)

    read, rows = kept.activations(sites=site, layers=layers, positions=where), kept.examples
    if len(read.index) != len(rows):
        raise InputError(f"position={position!r} must be one token in each problem.")
    states = {point: x.flatten(1) for point, x in read.items()}
    prompts = [ids[: place + 1] for ids, place in zip(kept.token_ids, read.index["position"], strict=True)]
    scan, scanned = pd.DataFrame(), torch.zeros(len(rows), dtype=torch.bool)
    if waves is None:
        choosing, _ = kept.split(share=min(0.7, _MOST_SCANNED / len(rows)), by=questions(problems[rows]))
        scanned = torch.isin(torch.tensor(rows), torch.tensor(choosing.examples))
        tokens = Tokens([prompts[row] for row in scanned.nonzero()])
        values = real.values[rows][scanned]
        scan = scan_periods((x[scanned] for x in states.values()), values, tokens, count, seed, circle)
        waves = Waves(tuple(scan["period"][scan["found"]]), real.whole)

    sample = Sample(problems[rows], rows, Tokens(prompts), (~scanned).nonzero()[:, 0])
    targets = [Target(real, waves, sample, count, seed)]
    if other is not None and (apart := _decoy_waves(other, waves, real)).periods:
        targets.append(Target(other, apart, sample, count, seed))
    means = _fit_layers(targets, states, kept, further, where)

    notes = study.notes
    if periods is None and len(waves.periods) == MOST_FOUND:
        notes.append(f"The scan stops at the {MOST_FOUND} periods that are read best. `scan` shows any others.")
    place: dict[str, Any] = {"site": site, "position": where, "digit": problems.digit}
    prompt = problems[:1].encode(model, numbers=numbers).prompts[0]
    facts = {"held_out": len(sample.scored), "controls": count, "first_prompt": prompt, **place}

    def planes_of(target: Target) -> Planes:
        own = target.fields()
        return Planes(
            **place | own | {"table": with_frequencies(own["table"], circle)},
            circle=circle,
            layers=tuple(map(study.parts.depth, points)),
            means=means,
            fitted=checksums(problems).unique(),
            targets=torch.tensor(problems.targets).unique(),
            provenance=study.provenance(**facts, of=own["of"], periods=own["periods"]),
            notes=notes + target.notes(),
        )

    planes, *of_decoy = map(planes_of, targets)
    return replace(planes, scan=with_frequencies(scan, circle), decoy=next(iter(of_decoy), None))


def _fit_layers(
    targets: list[Target], states: dict[Point, Tensor], kept: Study, further: Study | None, where: Positions
) -> Tensor:
    """Add each layer to each target, from one regression for them all. It returns the mean states."""
    features, sizes = torch.cat([own.features for own in targets], dim=1), [own.features.shape[1] for own in targets]

    def batch_moments(batch: Batch) -> dict[Point, Tensor]:
        return {point: moments(x.flatten(1), features[batch.examples]) for point, x in batch.items()}

    rest, means = {} if further is None else further.total(batch_moments, sites=states, positions=where), []
    for point, x in states.items():
        mean, covariation, ridge = ridge_of(moments(x, features[kept.examples]) + rest.get(point, 0), x.shape[1])
        means.append(mean)
        of_kept = Ridge(x)
        for target, *parts in zip(targets, covariation.split(sizes, 1), ridge.split(sizes, 1), strict=True):
            target.add(kept.parts.depth(point), of_kept, *parts)
    return torch.stack(means)


def _bounded(study: Study, points: tuple[Point, ...]) -> tuple[Study, Study | None]:
    """The problems whose states are kept, and any others."""
    if len(study) <= _MOST_KEPT:
        return study, None
    width = study.parts.units(points[0]) if points[0].site == "neuron" else study.parts.d_model
    if (needed := 8 * width**2 * len(points)) > _MOST_BYTES:
        raise InputError(
            f"Sums over so many problems would take {needed / 2**30:.0f} GB for these {len(points)} layers. "
            f"Give fewer layers=, or at most {_MOST_KEPT:,} problems."
        )
    return study.split(share=_MOST_KEPT / len(study))


def _circle(spelling: Spelling, of: QuantityLike, waves: Waves | None) -> int | None:
    """The size of a modular model's circle, if the number is made of its residues and the waves close round it."""
    size = len(spelling.values)
    closes = waves is None or all(abs(size / period - round(size / period)) < 1e-6 for period in waves.periods)
    return size if spelling.ids and isinstance(of, str) and closes else None


def _varying(waves: Waves, quantity: Quantity) -> Waves:
    features = waves(quantity.values)
    for period, r2 in zip(waves.periods, waves.r2(features, features), strict=True):
        if r2.isnan():
            raise InputError(f"The waves of period {period:g} are the same in every problem. Leave that period out.")
    return waves


def _decoy_waves(decoy: Quantity, waves: Waves, real: Quantity) -> Waves:
    """The same periods, but for those that the real number decides: a + b and a - b have the same parity."""
    own = Waves(waves.periods, decoy.whole)
    shares = own_share(own, own(decoy.values), waves(real.values))
    return Waves(tuple(period for period, share in zip(own.periods, shares, strict=True) if share > 0.5), decoy.whole)
