"""Finding outlier dimensions: nominate by gradient, weight and size, then remove the nominees and measure."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from mechfourier.core.edit import Sites
from mechfourier.core.errors import InputError, check_at_least, check_count
from mechfourier.core.stats import interval_columns
from mechfourier.core.verdicts import ROUNDS
from mechfourier.data import Problems
from mechfourier.outliers.dimensions.deciding import CLEARLY, NOT_ONE, OUTLIER, UNDECIDED, Rule, Search, further_pieces
from mechfourier.outliers.dimensions.found import Outliers
from mechfourier.outliers.dimensions.screen import Screen, gradient_screen
from mechfourier.outliers.dimensions.weights import NormWeights, norm_weights
from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES, Yardstick
from mechfourier.outliers.dimensions.zeroing import drawn_dims, removal_points, sites_of
from mechfourier.study import Study

_BY_GRADIENT, _BY_WEIGHT, _BY_SIZE = 12, 4, 3
_CONTROLS, _SAMPLE, _MAX_TOKENS = 19, 32, 64
_FEWEST_PREDICTIONS, _FEWEST_AT_A_GLANCE = 40, 8
_MOST_GROWTH = 8
_FEWEST_ORDINARY = 4
"""Fewer dimensions in use than this stand apart from all the others, and cannot be each other's controls."""
_FLOOR_IN_NATS = 0.1
_FLOOR_OF_VARIANCE = 0.1
_ROUNDING = 1e-6
_MOSTLY_IDLE = (
    "Only {} of the {} dimensions are in use: the model can lose all the rest together. An outlier therefore has to "
    "stand out among those in use."
)
_WITHOUT_A_SCALE = (
    "Random dimensions move the score by more than it varies, as in an untrained model. Only a dimension that is also "
    "far larger than the others is then called an outlier. Labels would give damage a scale."
)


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

    The threshold is `floor`, or five times the damage of random dimensions if that is more: 25 times, where damage is
    the square of the output's change. If most dimensions are idle, those are drawn among the ones in use. A candidate
    is an "outlier" if its damage reaches the threshold and its interval lies above what random dimensions do; it is
    "not one" if its interval lies below the threshold; otherwise it is "undecided". While an interval holds the
    threshold, that candidate is removed on more of the data.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Anything that `evaluate` takes but problems. Sixteen short paragraphs are enough. Without data, only
            the weight rules are applied.
        candidates: How many dimensions the gradient screen nominates. By default 12.
        controls: How many random dimensions are the control. By default 19, or `candidates` if that is given.
        floor: The least damage that counts. By default 0.1 nats. A loss in other units has a floor in those: the
            damage that changes the output by a tenth of its variance.
        sample: Use this many pieces of the data, drawn at random. None uses all. A dimension that is clearly harmless
            on a quarter of them is not removed on the rest.
        max_sample: The most pieces that a close case is removed on. By default, eight times `sample`.
        max_tokens: Texts are split into pieces of at most this length. A labelled text is never split.
        norms: The norms from whose outputs dimensions are removed, with the choices and the default of `zero_dims`. The
            weight rules look at the same norms.
        sigma: The weight rules count a gain or bias as unusual beyond this many standard deviations.
        pooling: For a model of text with no head, "mean", "first" or "last" pools its tokens into embeddings, and
            damage is the change in the similarities between texts. None measures the change of the last hidden state.
            "auto" pools as sentence-transformers does, if that saved the model, but leaves out any dense layer after
            the pooling. Each text is compared with up to 256 others, and `accuracy` is how often its nearest one stays.
        seed: Fixes the sample, the masks and the controls.
    """
    _check_options(candidates, controls, floor, sample, max_sample)
    parts = Study(model).parts
    points = removal_points(parts, norms=norms)
    weights = norm_weights(model, sigma=sigma, norms=sites_of(points))
    if data is None:
        options = {"candidates": candidates, "controls": controls, "floor": floor, "max_sample": max_sample}
        given = {name: value is not None for name, value in options.items()}
        given |= {"sample": sample != _SAMPLE, "max_tokens": max_tokens != _MAX_TOKENS, "pooling": pooling != "auto"}
        return _by_weights_alone(weights, [name for name, is_given in given.items() if is_given])
    if isinstance(data, Problems):
        raise InputError("Outliers are found on texts, images or audio. Give the problems' prompts as texts.")
    window = None if parts.modality != "text" and max_tokens == _MAX_TOKENS else max_tokens
    study, yardstick = Study(model, data, sample=sample, max_tokens=window, seed=seed), Yardstick.of(parts, pooling)
    if len(study) < FEWEST_EXAMPLES:
        raise InputError(
            f"There is too little data: {len(study)} examples cannot tell damage from chance. "
            f"Give at least {FEWEST_EXAMPLES}; sixteen short paragraphs are enough."
        )

    def more_data() -> Iterator[Study]:
        if sample is not None and len(study) == sample:
            most = max_sample or _MOST_GROWTH * sample
            yield from further_pieces(study, Study(model, study.data, sample=most, max_tokens=window, seed=seed), most)

    screen, draws = gradient_screen(study, points), study.draws(controls or candidates or _CONTROLS)
    by_gradient = screen.gradient.argsort(descending=True).tolist()
    ranked = by_gradient[: min(candidates or _BY_GRADIENT, parts.d_model // 3)]
    by_weight = weights.overview()["dim"].head(_BY_WEIGHT).tolist()
    nominees = list(dict.fromkeys(ranked + by_weight + screen.size.argsort(descending=True)[:_BY_SIZE].tolist()))
    if len(nominees) == parts.d_model:
        raise InputError(f"{parts.name} is only {parts.d_model} wide, which leaves no dimension as a control.")
    others = [dim for (dim,) in drawn_dims(parts, nominees, 1, draws)]

    floor = _usual_floor(yardstick, screen) if floor is None else floor
    search = Search(study, points, yardstick, floor, _glance(study, screen))
    intact_loss, rule, notes = search.begin(nominees, others), search.rule(others), study.notes
    has_any = any(rule.verdict(search.rises[dim]) != NOT_ONE for dim in nominees)
    if has_any and _FEWEST_ORDINARY <= len(in_use := search.in_use(by_gradient)) < parts.d_model:
        ordinary = search.ordinary(in_use, draws)
        nominees += [dim for dim in ordinary if dim not in nominees + others]
        if search.rule(ordinary).threshold > rule.threshold:
            rule = search.rule(ordinary)
            notes.append(_MOSTLY_IDLE.format(len(in_use), parts.d_model))
    search.settle(nominees, rule, more_data())
    verdicts = {dim: rule.verdict(search.rises[dim]) for dim in nominees}
    if study.objective == "distance" and parts.head != "none" and rule.chance > floor:
        small = [dim for dim in nominees if screen.size[dim] < CLEARLY**2 / parts.d_model]
        verdicts |= {dim: UNDECIDED for dim in small if verdicts[dim] == OUTLIER}
        notes.append(_WITHOUT_A_SCALE)
    table = _table(search, verdicts, screen, weights)
    facts = {"intact_loss": intact_loss, "threshold": rule.threshold, "floor": floor, "controls": len(others)}
    return Outliers(
        table=table,
        dims=table["dim"][table["outlier"]].tolist(),
        confirmed=True,
        weights=weights,
        provenance=study.provenance(
            **yardstick.facts, **facts, max_sample=max_sample, sigma=sigma, norms=sites_of(points)
        ),
        notes=notes + _doubts(table, rule, floor, ranked),
    )


def _check_options(
    candidates: int | None, controls: int | None, floor: float | None, sample: int | None, max_sample: int | None
) -> None:
    for name, count in {"candidates": candidates, "controls": controls}.items():
        if count is not None:
            check_count(name, count, 2, ROUNDS[-1])
    if floor is not None:
        check_at_least("floor", floor, 0)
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
        weights=weights,
        provenance=weights.provenance,
        notes=["No data was given, so nothing was removed: these are only candidates. Pass some data to test them."],
    )


def _glance(study: Study, screen: Screen) -> int:
    """A quarter of a language model's pieces, or more. Where a piece is one prediction, a few would tell too little."""
    if study.objective not in ("masked-LM", "next-token"):
        return len(study)
    if screen.predictions < _FEWEST_PREDICTIONS:
        raise InputError(
            f"There is too little text: it gives {screen.predictions} predictions to score, and an answer needs "
            f"{_FEWEST_PREDICTIONS}. Sixteen short paragraphs are enough."
        )
    return max(_FEWEST_AT_A_GLANCE, len(study) // 4, math.ceil(len(study) * _FEWEST_PREDICTIONS / screen.predictions))


def _usual_floor(yardstick: Yardstick, screen: Screen) -> float:
    if screen.variance is None:
        return _FLOOR_IN_NATS
    if yardstick.pooling is not None:
        return _FLOOR_OF_VARIANCE / 2  # Standardised values that correlate by r differ by 2 (1 - r), squared.
    if screen.variance < _ROUNDING**2:
        raise InputError("Every example has the same score, so damage has no scale. Give varied data, or a floor=.")
    return _FLOOR_OF_VARIANCE * screen.variance


def _table(search: Search, verdicts: dict[int, str], screen: Screen, weights: NormWeights) -> pd.DataFrame:
    measured = {
        dim: interval_columns("damage", *rises.damage)
        | {"role": "candidate" if dim in verdicts else "control", "pieces": len(rises.total)}
        for dim, rises in search.rises.items()
    }
    table = weights.rules[["dim"]].join(pd.DataFrame.from_dict(measured, orient="index"))
    table["verdict"] = table["dim"].map(verdicts).fillna("")
    table["screen"] = (screen.gradient / screen.gradient[screen.gradient > 0].median()).numpy()
    table.insert(1, "outlier", table["verdict"] == OUTLIER)
    table = table.join(weights.rules.drop(columns="dim")).join(screen.criteria)
    return table.sort_values(["outlier", "damage", "screen"], ascending=False, ignore_index=True)


def _doubts(table: pd.DataFrame, rule: Rule, floor: float, ranked: list[int]) -> list[str]:
    notes = []
    if undecided := table["dim"][(table["verdict"] == UNDECIDED) & (table["damage_low"] < rule.threshold)].tolist():
        notes.append(
            f"The intervals of {undecided} are too wide to tell. More data or a larger max_sample= may decide."
        )
    if marginal := table["dim"][table["outlier"] & (table["damage_low"] < rule.threshold)].tolist():
        notes.append(f"The intervals of {marginal} reach below the threshold, so other data may not confirm them.")
    if 3 * table["outlier"][table["dim"].isin(ranked)].sum() > 2 * len(ranked):
        notes.append("Most candidates are outliers, so there may be more. Raise candidates= to look further.")
    worst = table[table["role"] == "control"].iloc[0]
    if worst.damage >= floor and rule.threshold > floor:
        notes.append(
            f"The random dimension {worst.dim} itself adds {worst.damage:+.2g}, which raises the threshold. "
            "Milder outliers may lie below it."
        )
    return notes
