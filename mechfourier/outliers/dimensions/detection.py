"""Finding outlier dimensions: nominate by gradient, weight and size, then remove the nominees and measure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from mechfourier.core.edit import Sites
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import provenance
from mechfourier.core.stats import interval_columns, p_value
from mechfourier.data.sources import as_data
from mechfourier.engine.samples import Samples
from mechfourier.evaluation.evidence import Evidence, Trial
from mechfourier.interventions.controls import DRAWS, MAX_DRAWS, Draws
from mechfourier.models.backends import Backend, backend_of
from mechfourier.outliers.dimensions.damage import damage_columns
from mechfourier.outliers.dimensions.deciding import (
    CLEARLY,
    NOT_ONE,
    OUTLIER,
    UNDECIDED,
    Rises,
    Rule,
    further_samples,
    settle,
)
from mechfourier.outliers.dimensions.found import Outliers
from mechfourier.outliers.dimensions.screen import Screen, gradient_screen
from mechfourier.outliers.dimensions.weights import NormWeights, check_size, norm_weights
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES, Yardstick
from mechfourier.outliers.dimensions.zeroing import control_dims, drawn_dims, removal, removal_points, sites_of
from mechfourier.outliers.states import count_predictions, sampled

_BY_GRADIENT, _BY_WEIGHT, _BY_SIZE = 12, 4, 3
_ALWAYS_TRIED, _MISSES_IN_A_ROW = 8, 6
_SAMPLE, _MAX_TOKENS = 32, 64
_MOST_GROWTH = 8
_FEWEST_PREDICTIONS = 40
_FLOOR_IN_NATS = 0.1
_FLOOR_OF_VARIANCE = 0.1
_ROUNDING = 1e-6


def find_outliers(
    model: Any,
    data: Any = None,
    *,
    candidates: int | None = None,
    controls: int | None = None,
    floor: float | None = None,
    sample: int | None = _SAMPLE,
    max_sample: int | None = None,
    max_tokens: int = _MAX_TOKENS,
    norms: Sites | None = None,
    sigma: float = 3.0,
    pooling: str | None = "auto",
    seed: int = 0,
) -> Outliers:
    """Find the few dimensions that a model cannot lose.

    The threshold is `floor`, or five times the damage of random dimensions if that is more. A candidate is an
    "outlier" if its damage reaches the threshold and its interval lies above what random dimensions do; it is "not one"
    if its interval lies below the threshold; otherwise it is "undecided". While an interval holds the threshold, that
    candidate is removed on more of the data.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Anything that `evaluate` takes but problems. Sixteen short paragraphs are enough. Without data, only
            the weight rules are applied.
        candidates: How many dimensions the gradient screen nominates. By default 12, of which the last four are
            spared if an outlier was found and the six before them are harmless.
        controls: How many random dimensions are the control. By default 19, or `candidates` if that is given.
        floor: The least damage that counts. By default 0.1 nats. A loss in other units has a floor in those: the
            damage that changes the output by a tenth of its variance.
        sample: Begin with this many pieces of the data, drawn at random. None uses all.
        max_sample: The most pieces that a close case is removed on. By default, eight times `sample`.
        max_tokens: Texts are split into pieces of at most this length. A labelled text is never split.
        norms: The norms from whose outputs dimensions are removed, with the choices and the default of `zero_dims`. The
            weight rules look at the same norms.
        sigma: The weight rules count a gain or bias as unusual beyond this many standard deviations.
        pooling: For a model of text with no head, "mean", "first" or "last" pools its tokens into embeddings, and
            damage is the change in the similarities between texts. None measures the change of the last hidden state.
            "auto" pools as sentence-transformers does, if that saved the model.
        seed: Fixes the sample, the masks and the controls.
    """
    _check_options(candidates, controls, floor, sample, max_sample)
    backend, draws = backend_of(model), Draws(controls or candidates or DRAWS, seed)
    points = removal_points(backend, norms=norms)
    weights = norm_weights(model, sigma=sigma, norms=sites_of(points))
    if data is None:
        options = {"candidates": candidates, "controls": controls, "floor": floor, "max_sample": max_sample}
        given = {name: value is not None for name, value in options.items()}
        given |= {"sample": sample != _SAMPLE, "max_tokens": max_tokens != _MAX_TOKENS, "pooling": pooling != "auto"}
        return _by_weights_alone(weights, [name for name, is_given in given.items() if is_given])
    data, yardstick = as_data(data, backend.modality), Yardstick.of(backend, pooling)
    window = None if backend.modality != "text" and max_tokens == _MAX_TOKENS else max_tokens
    samples = sampled(backend, data, sample, window, seed)
    _check_enough(samples)

    def remove(pieces: Samples, groups: Mapping[Any, Sequence[int]]) -> Evidence:
        trials = {name: Trial(removal(backend, dims, points)) for name, dims in groups.items()}
        return yardstick.weigh(pieces, trials, "Removing dimensions")

    def more_data() -> Iterator[Samples]:
        if sample is not None and len(samples) == sample:
            most = max_sample or _MOST_GROWTH * sample
            yield from further_samples(samples, sampled(backend, data, most, window, seed), most)

    screen = gradient_screen(samples, points)
    ranked = screen.gradient.argsort(descending=True)[: min(candidates or _BY_GRADIENT, backend.d_model // 3)].tolist()
    by_weight = weights.overview()["dim"].head(_BY_WEIGHT).tolist()
    by_size = screen.size.argsort(descending=True)[:_BY_SIZE].tolist()
    nominees = list(dict.fromkeys(ranked + by_weight + by_size))
    if not (others := control_dims(backend, nominees, draws)):
        raise InputError(f"{backend.name} is only {backend.d_model} wide, which leaves no dimension as a control.")
    groups = _groups(backend, {"best two by gradient": ranked[:2], "best by weight": by_weight}, nominees, seed)
    reserve = [] if candidates else [dim for dim in ranked[_ALWAYS_TRIED:] if dim not in by_weight + by_size]
    tried = [dim for dim in nominees if dim not in reserve]
    first = remove(samples, _alone(tried + others) | groups)

    floor = _usual_floor(yardstick, screen) if floor is None else floor
    rule = Rule(floor, chance=float(torch.tensor(_damage(first, others)).square().mean().sqrt()))
    if reserve and not _has_run_dry([rule.verdict(Rises.of(first, dim)) for dim in ranked[:_ALWAYS_TRIED]]):
        first, tried = replace(first, scores=first.scores | remove(samples, _alone(reserve)).scores), nominees
    rises = {dim: Rises.of(first, dim) for dim in tried}
    rises = settle(rises, rule, more_data(), lambda pieces, dims: remove(pieces, _alone(dims)))
    table = _table(_measured(first, rises, others, rule), screen, weights)
    together = [
        {"removed": name, "dims": dims, **damage_columns(first.scores[name], first.intact)}
        for name, dims in groups.items()
    ]
    facts: dict[str, Any] = {
        "intact_loss": first.intact.mean_loss,
        "threshold": rule.threshold,
        "floor": floor,
        "controls": len(others),
    }
    facts |= {"max_tokens": window, "max_sample": max_sample, "sigma": sigma, "norms": sites_of(points)}
    return Outliers(
        table=table,
        dims=table["dim"][table["outlier"]].tolist(),
        confirmed=True,
        together=pd.DataFrame(together),
        weights=weights,
        provenance=provenance(**yardstick.facts(samples), **facts),
        notes=samples.notes + _doubts(table, rule, ranked),
    )


def _check_options(
    candidates: int | None, controls: int | None, floor: float | None, sample: int | None, max_sample: int | None
) -> None:
    if candidates is not None:
        check_count("candidates", candidates, 2, MAX_DRAWS)
    if controls is not None:
        check_count("controls", controls, 2, MAX_DRAWS)
    if floor is not None:
        check_size("floor", floor)
    if sample is not None:
        check_count("sample", sample)
    if max_sample is not None:
        if sample is None:
            raise InputError("max_sample= would have no effect, since sample=None uses all the data from the start.")
        check_count("max_sample", max_sample, sample)


def _by_weights_alone(weights: NormWeights, unused: list[str]) -> Outliers:
    if unused:
        raise InputError(f"{unused[0]}= needs data: without it, only the weights are examined. Pass some data.")
    named = weights.overview()
    return Outliers(
        table=pd.concat([named, weights.rules.drop(named.index)], ignore_index=True),
        dims=named["dim"].tolist(),
        confirmed=False,
        together=pd.DataFrame(),
        weights=weights,
        provenance=weights.provenance,
        notes=["No data was given, so nothing was removed: these are only candidates. Pass some data to test them."],
    )


def _check_enough(samples: Samples) -> None:
    if len(samples) < FEWEST_EXAMPLES:
        raise InputError(
            f"There is too little data: {len(samples)} examples cannot tell damage from chance. "
            f"Give at least {FEWEST_EXAMPLES}; sixteen short paragraphs are enough."
        )
    if samples.objective in ("masked-LM", "next-token"):
        predictions = count_predictions(samples, _FEWEST_PREDICTIONS)
        if predictions < _FEWEST_PREDICTIONS:
            raise InputError(
                f"There is too little text: it gives {predictions} predictions to score, and an answer needs "
                f"{_FEWEST_PREDICTIONS}. Sixteen short paragraphs are enough."
            )


def _alone(dims: Sequence[int]) -> dict[Any, list[int]]:
    return {dim: [dim] for dim in dims}


def _has_run_dry(verdicts: list[str]) -> bool:
    """Whether the screen, going down its ranking, has found an outlier and then only harmless dimensions."""
    return OUTLIER in verdicts and set(verdicts[-_MISSES_IN_A_ROW:]) == {NOT_ONE}


def _groups(backend: Backend, best: dict[str, list[int]], nominees: list[int], seed: int) -> dict[str, list[int]]:
    """The best candidates as sets, and one random set of each size."""
    groups = {name: dims for name, dims in best.items() if len(dims) > 1}
    for size in dict.fromkeys(map(len, list(groups.values()))):
        (groups[f"random {size}"],) = drawn_dims(backend, nominees, size, Draws(1, seed))
    return groups


def _usual_floor(yardstick: Yardstick, screen: Screen) -> float:
    if screen.variance is None:
        return _FLOOR_IN_NATS
    if yardstick.pooling is not None:
        return _FLOOR_OF_VARIANCE / 2  # Standardised values that correlate by r differ by 2 (1 - r), squared.
    if screen.variance < _ROUNDING**2:
        raise InputError("Every example has the same score, so damage has no scale. Give varied data, or a floor=.")
    return _FLOOR_OF_VARIANCE * screen.variance


def _damage(evidence: Evidence, dims: Sequence[int]) -> list[float]:
    return [evidence.scores[dim].mean_loss - evidence.intact.mean_loss for dim in dims]


def _measured(first: Evidence, candidates: dict[int, Rises], controls: list[int], rule: Rule) -> pd.DataFrame:
    """A row for each dimension that was removed. A p-value is of the first sample, which the controls share."""
    chance, rows = _damage(first, controls), {}
    for (dim, rises), damage in zip(candidates.items(), _damage(first, list(candidates)), strict=True):
        rows[dim] = interval_columns("damage", *rises.damage) | {
            "role": "candidate",
            "verdict": rule.verdict(rises),
            "pieces": len(rises.total),
            "p_value": p_value(damage, chance, _ROUNDING),
        }
    for dim in controls:
        rises = Rises.of(first, dim)
        rows[dim] = interval_columns("damage", *rises.damage) | {"role": "control", "pieces": len(rises.total)}
    return pd.DataFrame.from_dict(rows, orient="index")


def _table(measured: pd.DataFrame, screen: Screen, weights: NormWeights) -> pd.DataFrame:
    table = weights.rules[["dim"]].join(measured).assign(screen=(screen.gradient / screen.gradient.median()).numpy())
    table["verdict"] = table["verdict"].fillna("")
    table.insert(1, "outlier", table["verdict"] == OUTLIER)
    table = table.join(weights.rules.drop(columns="dim")).join(screen.criteria)
    return table.sort_values(["outlier", "damage", "screen"], ascending=False, ignore_index=True)


def _doubts(table: pd.DataFrame, rule: Rule, ranked: list[int]) -> list[str]:
    notes = []
    if undecided := table["dim"][table["verdict"] == UNDECIDED].tolist():
        notes.append(
            f"The intervals of {undecided} are too wide to tell. More data or a larger max_sample= may decide."
        )
    if marginal := table["dim"][table["outlier"] & (table["damage_low"] < rule.threshold)].tolist():
        notes.append(f"The intervals of {marginal} reach below the threshold, so other data may not confirm them.")
    if 3 * table["outlier"][table["dim"].isin(ranked)].sum() > 2 * len(ranked):
        notes.append("Most candidates are outliers, so there may be more. Raise candidates= to look further.")
    worst = table[table["role"] == "control"].iloc[0]
    if worst.damage >= rule.floor and CLEARLY * rule.chance > rule.floor:
        notes.append(
            f"The random dimension {worst.dim} itself adds {worst.damage:+.2g}, which raises the threshold. "
            "Milder outliers may lie below it."
        )
    return notes
