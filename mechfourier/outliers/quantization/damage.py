"""`quantization_damage`."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from reprlib import repr as brief
from typing import Any

import pandas as pd

from mechfourier.core.errors import InputError, check_count
from mechfourier.core.options import progress
from mechfourier.core.verdicts import check_controls
from mechfourier.interventions import patched, quantized
from mechfourier.outliers.massive.survey import scored_pieces
from mechfourier.outliers.quantization.channels import ChannelRanges, ranges_of
from mechfourier.outliers.quantization.result import MOST_UNEVEN, RANDOM_LAYERS, SPARED, UNREPAIRED, QuantizationDamage
from mechfourier.study import INTACT, Draws, Study, Trial

CANDIDATES = 12
_MOST_LAYERS = 10_000
_BUDGET_SHARE = 0.1
_SMALLEST_BUDGET = 0.01  # In nats, 1% of the perplexity.
_MARGIN = 0.5  # A list fits the data that chose it better than any other, so there it must meet half the budget.
_KEPT_CHANNELS = 8
_ORDERS = ("damage", "screen", "unevenness")
"""The columns that rank layers. None of them is best for every length of list."""

Rounding = Callable[..., Any]
"""`mf.quantized` with the scheme under study. Its first argument lists further layers to keep in full precision."""


def quantization_damage(
    model: Any,
    data: Any,
    *,
    bits: int = 8,
    inputs: str | None = "tensor",
    input_bits: int | None = None,
    calibration: Any = None,
    held_out: Any = None,
    keep: str | Iterable[str] = (),
    budget: float | None = None,
    max_spared: int = 15,
    candidates: int | None = CANDIDATES,
    controls: int | None = None,
    sample: int | None = 32,
    max_tokens: int | None = 128,
    seed: int = 0,
) -> QuantizationDamage:
    """What quantising a model costs, which linear layers are to blame, and the cheapest repair.

    One backward pass screens every layer, and the top few are then rounded one by one. Layers are spared greedily until
    the loss is within the budget. That list is scored on held-out data beside as many random layers, as many of the
    most uneven, and the repairs that spare none. It all costs about 100 passes over half of the data.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio, on which the layers are ranked and chosen.
        bits: The number of bits in a rounded weight.
        inputs: "tensor" gives each layer's input one scale, "token" one for each token, and None leaves it unrounded.
        input_bits: The number of bits in a rounded input. By default, `bits`.
        calibration: The data on which the inputs' ranges are measured. By default, that on which layers are chosen.
            Texts that are also held out neither calibrate nor choose.
        held_out: The data on which the repairs are scored. By default, a random half of `data` is set aside.
        keep: Layers that stay in full precision throughout, named as in `mf.quantized`.
        budget: The rise in loss that you accept. By default a tenth of the damage, and at least 0.01.
        max_spared: The longest list to consider.
        candidates: How many of the screen's top layers are measured alone, with half as many of the most uneven. None
            measures every layer.
        controls: How many random lists are drawn. By default, as many as the verdict needs.
        sample: Use at most this many pieces of each kind of data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the split, the masks, the controls and the rotation.
    """
    _check_search(budget, max_spared, candidates)
    check_controls(controls)
    study_of = partial(scored_pieces, model, sample=sample, max_tokens=max_tokens, seed=seed)
    study, scheme = study_of(data), dict[str, Any](bits=bits, inputs=inputs, input_bits=input_bits)
    if any(label.startswith("<quantized") for label in study.provenance()["active"]):
        raise InputError("quantization_damage does its own rounding. Call it outside the block of mf.quantized.")
    plain: Any = quantized(**scheme, calibration=study, keep=keep)
    if not (layers := plain.linear_layers(model)):
        raise InputError("keep= names every linear layer, so nothing is left to round.")
    if held_out is None and len(study) < 2:
        raise InputError("Layers are chosen on some data and scored on other data. Give more, or pass held_out=.")
    choosing, testing = study.split(share=0.5) if held_out is None else (study, study_of(held_out))
    choosing = _without(choosing, testing, "data")
    calibrating = choosing if calibration is None else _without(study_of(calibration), testing, "calibration=")
    ranges = ranges_of(calibrating)

    def rounding(spared: Iterable[str] = (), **changes: Any) -> Any:
        options: dict[str, Any] = {**scheme, "calibration": ranges, "seed": seed, **changes}
        return quantized(**options, keep=[*plain.keep, *spared])

    table = rank_layers(choosing, rounding, ranges, candidates)
    steps = _spare_greedily(choosing, rounding, table, budget, min(max_spared, len(layers) - 1))
    spared = steps["module"].tolist()[1:]
    table = table.assign(share=_share_of(table["damage"], steps["damage"][0]), spared=table["module"].isin(spared))

    trials = _lists(rounding, table, spared) | _other_repairs(rounding, calibrating, inputs, layers)
    evidence = testing.weigh(trials, controls=controls, baseline=UNREPAIRED, label="Comparing repairs")
    scores = dict(evidence.scores)
    intact = scores.pop(INTACT)
    repairs = pd.DataFrame(
        {"repair": name, "loss": own.mean_loss, **own.damage_columns(intact)} for name, own in scores.items()
    )
    damage, draws = repairs["damage"][0], evidence.draws({"repair": INTACT})
    if len(draws):
        draws["damage"] += damage  # They were measured from the unrepaired model.
    tested = evidence.table().set_index("condition").loc[SPARED if spared else UNREPAIRED]
    sizes = {"choosing_pieces": len(choosing), "calibration_pieces": len(calibrating), "held_out_pieces": len(testing)}
    search = {"keep": plain.keep, "max_spared": max_spared, "candidates": candidates, "controls": controls}
    return QuantizationDamage(
        table=table,
        spared=spared,
        repairs=repairs.assign(removed=1 - _share_of(repairs["damage"], damage)),
        steps=steps,
        draws=draws,
        loss=intact.mean_loss,
        budget=_budget_for(damage, budget),
        p_value=float(tested["p_value"]),
        verdict=tested["verdict"],
        provenance=study.provenance(scheme=str(plain.scheme), **scheme, **sizes, **search),
        notes=list(dict.fromkeys(choosing.notes + evidence.notes)),
    )


def _check_search(budget: float | None, max_spared: int, candidates: int | None) -> None:
    is_number = isinstance(budget, Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and 0 < budget < math.inf):
        raise InputError(f"budget={brief(budget)} must be a rise in loss above 0, such as 0.05.")
    check_count("max_spared", max_spared, 0, _MOST_LAYERS)
    if candidates is not None:
        check_count("candidates", candidates, 1, _MOST_LAYERS)


def _without(study: Study, held_out: Study, name: str) -> Study:
    """A study without the pieces of text that are also held out, which would score too well."""
    if study.parts.modality != "text":
        return study
    held = set(map(tuple, held_out.token_ids))
    if not (rows := [row for row, ids in enumerate(study.token_ids) if tuple(ids) not in held]):
        raise InputError(f"All of {name} is also held out to score the repairs. Give other texts for one of them.")
    return study.take(rows)


def _budget_for(damage: float, given: float | None) -> float:
    return float(max(_BUDGET_SHARE * damage, _SMALLEST_BUDGET) if given is None else given)


def _share_of(part: pd.Series, damage: float) -> pd.Series:
    """A share of the damage, which means nothing where there is none."""
    return part / (damage if damage > 0 else math.nan)


def _ranked(table: pd.DataFrame, column: str) -> list[str]:
    """The layers that have a value in a column, largest first."""
    return table.dropna(subset=column).sort_values(column, ascending=False, kind="stable")["module"].tolist()


def rank_layers(study: Study, rounding: Rounding, ranges: ChannelRanges, candidates: int | None) -> pd.DataFrame:
    """A row for each layer, with the damage of the first `candidates` by the screen and half as many by unevenness."""
    screen, unevenness = rounding().screen(study), ranges.table.set_index("module")["ratio"]
    table = pd.DataFrame(
        {
            "module": layer.name,
            "layer": layer.layer,
            "weights": sum(weight.numel() for weight in layer.weights()),
            "unevenness": unevenness[layer.input_names[0]],
            "screen": screen[layer.name] / (sum(screen.values()) or 1.0),
        }
        for layer in rounding().linear_layers(study.model)
    )
    measured = _ranked(table, "screen")[:candidates] + _ranked(table, "unevenness")[: (candidates or 0) // 2]
    evidence = study.weigh({name: rounding(only=name) for name in measured}, controls=0, label="Single layers")
    damage = evidence.table({"module": INTACT})[["module", "damage", "damage_low", "damage_high"]]
    return table.merge(damage, how="left")


def _spare_greedily(
    study: Study, rounding: Rounding, table: pd.DataFrame, budget: float | None, most: int
) -> pd.DataFrame:
    """The layers in the order in which to spare them, each with the loss once it and those before it are spared.

    Each step tries the first layer that is left in each of the three orders, and takes the one that helps most.
    """

    def loss_sparing(names: list[str]) -> float:
        with patched(study.model, rounding(names)):
            return study.evaluate().loss

    intact, losses, spared = study.evaluate().loss, [loss_sparing([])], list[str]()
    goal = intact + _MARGIN * _budget_for(losses[0] - intact, budget)
    for _ in progress(range(most), "Choosing layers to spare"):
        if losses[-1] <= goal:
            break
        left = table[~table["module"].isin(spared)]
        heads = dict.fromkeys(name for order in _ORDERS for name in _ranked(left, order)[:1])
        tried = {name: loss_sparing([*spared, name]) for name in heads}
        spared.append(min(tried, key=tried.__getitem__))
        losses.append(tried[spared[-1]])
    steps = pd.DataFrame({"spared": range(len(losses)), "module": ["", *spared], "loss": losses})
    steps = steps.loc[: steps["loss"].idxmin()]  # Where the goal was missed, the last steps may have gained nothing.
    return steps.assign(damage=steps["loss"] - intact)


def _lists(rounding: Rounding, table: pd.DataFrame, spared: list[str]) -> dict[str, Trial]:
    """No repair, and the repairs that spare a list of layers."""

    def random_lists(draws: Draws) -> dict[str, list[Any]]:
        lists = draws.subsets("spared", table["module"].tolist(), len(spared), spared)
        return {RANDOM_LAYERS: [rounding(names) for names in lists]}

    trials = {UNREPAIRED: Trial(rounding(), controls=False)}
    if spared:
        trials[SPARED] = Trial(rounding(spared), random_lists, direction="fall")
        trials[MOST_UNEVEN] = Trial(rounding(_ranked(table, "unevenness")[: len(spared)]), controls=False)
    return trials


def _other_repairs(rounding: Rounding, calibrating: Study, inputs: str | None, layers: list[Any]) -> dict[str, Trial]:
    """The repairs that spare no layer, each named by the argument of `mf.quantized` that makes it."""
    repairs = {"rotate=True": rounding(rotate=True, calibration=calibrating), "smooth=True": rounding(smooth=True)}
    if min(layer.width for layer in layers) > _KEPT_CHANNELS:
        repairs[f"keep_channels={_KEPT_CHANNELS}"] = rounding(keep_channels=_KEPT_CHANNELS)
    if inputs == "tensor":
        repairs["inputs='token'"] = rounding(inputs="token")
    if inputs is not None:
        repairs["inputs=None"] = rounding(inputs=None, input_bits=None)
    return {name: Trial(own, controls=False) for name, own in repairs.items()}
