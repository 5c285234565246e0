"""`quantization_damage`."""

import math
import random
from collections.abc import Hashable
from dataclasses import replace
from numbers import Real
from reprlib import repr as brief
from typing import Any

import pandas as pd

from mechfourier.core.edit import Rewiring
from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.core.result import provenance
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import Scores
from mechfourier.evaluation.evidence import Evidence, Trial, weigh
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.models.record import active_changes
from mechfourier.outliers.quantization.layers import Names, as_names, chosen_layers
from mechfourier.outliers.quantization.ranking import (
    Calibrated,
    loss_sparing,
    rank_layers,
    ranked,
    share_of,
    spare_greedily,
)
from mechfourier.outliers.quantization.result import (
    MOST_UNEVEN,
    RANDOM_LAYERS,
    SPARED,
    UNREPAIRED,
    QuantizationDamage,
)
from mechfourier.outliers.quantization.rounding import USUAL_SMOOTHING, Scheme

CANDIDATES = 12
_MOST_LAYERS = 10_000
_BUDGET_SHARE = 0.1
_SMALLEST_BUDGET = 0.01  # In nats, 1% of the perplexity.
_MARGIN = 0.5  # A list fits the data that chose it better than any other, so there it must meet half the budget.
_KEPT_CHANNELS = 8


def quantization_damage(
    model: Any,
    data: Any,
    *,
    bits: int = 8,
    inputs: str | None = "tensor",
    input_bits: int | None = None,
    calibration: Any = None,
    held_out: Any = None,
    keep: Names = (),
    budget: float | None = None,
    max_spared: int = 15,
    candidates: int | None = CANDIDATES,
    controls: int = DRAWS,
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
        held_out: The data on which the repairs are scored. By default, a random half of `data` is set aside.
        keep: Layers that stay in full precision throughout, named as in `mf.quantized`.
        budget: The rise in loss that you accept. By default a tenth of the damage, and at least 0.01.
        max_spared: The longest list to consider.
        candidates: How many of the screen's top layers are measured alone, with half as many of the most uneven. None
            measures every layer.
        controls: How many random lists are drawn.
        sample: Use at most this many pieces of each kind of data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the split, the masks, the controls and the rotation.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    scheme = replace(Scheme.of(bits, inputs, input_bits), seed=seed)
    _check_search(budget, max_spared, candidates)
    if any(isinstance(change, Rewiring) for change in active_changes(backend)):
        raise InputError("quantization_damage does its own rounding. Call it outside the block of mf.quantized.")
    kept = as_names("keep", keep)
    layers = chosen_layers(backend, keep=kept)
    if not layers:
        raise InputError("keep= names every linear layer, so nothing is left to round.")

    def samples_of(given: Any, *, scored: bool = True) -> Samples:
        return Samples(backend, given, sample=sample, max_tokens=max_tokens, seed=seed, scored=scored)

    samples = samples_of(data)
    choosing, scoring = _halves(samples) if held_out is None else (samples, samples_of(held_out))
    calibrating = choosing if calibration is None else samples_of(calibration, scored=False)
    notes = list(dict.fromkeys([*choosing.notes, *scoring.notes, *_overlap_notes(scoring, choosing, calibrating)]))

    calibrated = Calibrated.on(calibrating, scheme, layers)
    table, intact = rank_layers(choosing, calibrated, candidates)
    steps = _steps(choosing, calibrated, table, intact.mean_loss, budget, min(max_spared, len(layers) - 1))
    spared = steps["module"].tolist()[1:]
    table["share"] = share_of(table["damage"], steps["damage"][0])
    table["spared"] = table["module"].isin(spared)

    trials = _list_trials(calibrated, spared, ranked(table, "unevenness"), draws) | _other_repairs(calibrated)
    evidence = weigh(scoring, trials, "Comparing repairs", effect=_loss_saved)
    repairs = _repairs_table(evidence)
    facts = samples.facts() | {
        "scheme": str(scheme),
        "bits": bits,
        "inputs": inputs,
        "input_bits": input_bits,
        "keep": kept,
        "choosing_pieces": len(choosing),
        "calibration_pieces": len(calibrating),
        "held_out_pieces": len(scoring),
        "max_spared": max_spared,
        "candidates": candidates,
        "controls": controls,
    }
    return QuantizationDamage(
        table=table,
        spared=spared,
        repairs=repairs,
        steps=steps,
        draws=evidence.draws_table(lambda name: {"repair": name}).drop(columns="effect", errors="ignore"),
        loss=evidence.intact.mean_loss,
        budget=_budget_for(repairs["damage"][0], budget),
        p_value=evidence.p_value(SPARED),
        provenance=provenance(**facts),
        notes=notes + evidence.notes(),
    )


def _check_search(budget: float | None, max_spared: int, candidates: int | None) -> None:
    is_number = isinstance(budget, Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and 0 < budget < math.inf):
        raise InputError(f"budget={brief(budget)} must be a rise in loss above 0, such as 0.05.")
    check_count("max_spared", max_spared, 0, _MOST_LAYERS)
    if candidates is not None:
        check_count("candidates", candidates, 1, _MOST_LAYERS)


def _halves(samples: Samples) -> tuple[Samples, Samples]:
    """A half to choose on and a half to score on. A text's pieces stay together, unless it is the only text."""
    owners = samples.origin if len(set(samples.origin)) > 1 else list(range(len(samples)))
    distinct = sorted(set(owners))
    if len(distinct) < 2:
        raise InputError("Layers are chosen on some data and scored on other data. Give more, or pass held_out=.")
    set_aside = set(random.Random(samples.seed).sample(distinct, len(distinct) // 2))
    choosing = [row for row, owner in enumerate(owners) if owner not in set_aside]
    scoring = [row for row, owner in enumerate(owners) if owner in set_aside]
    return samples.take(choosing), samples.take(scoring)


def _overlap_notes(scoring: Samples, *fitted_on: Samples) -> list[str]:
    seen = {tuple(row) for samples in fitted_on for row in samples.token_rows() or ()}
    repeated = sum(tuple(row) in seen for row in scoring.token_rows() or ())
    if not repeated:
        return []
    return [warn(f"{repeated} of the {len(scoring)} held-out pieces were also used to calibrate or to choose layers.")]


def _budget_for(damage: float, given: float | None) -> float:
    return float(max(_BUDGET_SHARE * damage, _SMALLEST_BUDGET) if given is None else given)


def _steps(
    samples: Samples, calibrated: Calibrated, table: pd.DataFrame, intact: float, budget: float | None, most: int
) -> pd.DataFrame:
    """The greedy search, from no layer spared to the whole list."""
    start = loss_sparing(samples, calibrated, ())
    goal = intact + _MARGIN * _budget_for(start - intact, budget)
    losses = {"": start} | spare_greedily(samples, calibrated, table, start=start, goal=goal, most=most)
    steps = pd.DataFrame({"spared": range(len(losses)), "module": list(losses), "loss": list(losses.values())})
    return steps.assign(damage=steps["loss"] - intact)


def _list_trials(calibrated: Calibrated, spared: list[str], by_unevenness: list[str], draws: Draws) -> dict[str, Trial]:
    trials = {UNREPAIRED: Trial(calibrated.sparing())}
    if spared:
        lists = draws.subsets("spared", calibrated.names, len(spared), spared)
        controls = {RANDOM_LAYERS: [calibrated.sparing(names) for names in lists]} if lists else {}
        trials[SPARED] = Trial(calibrated.sparing(spared), controls)
        trials[MOST_UNEVEN] = Trial(calibrated.sparing(by_unevenness[: len(spared)]))
    return trials


def _other_repairs(calibrated: Calibrated) -> dict[str, Trial]:
    """The repairs that spare no layer, each named by the argument of `mf.quantized` that makes it."""
    scheme = calibrated.scheme
    schemes = {"rotate=True": replace(scheme, rotate=True), "smooth=True": replace(scheme, smooth=USUAL_SMOOTHING)}
    if min(layer.width for layer in calibrated.layers) > _KEPT_CHANNELS:
        schemes[f"keep_channels={_KEPT_CHANNELS}"] = replace(scheme, keep_channels=_KEPT_CHANNELS)
    if scheme.inputs == "tensor":
        schemes["inputs='token'"] = replace(scheme, inputs="token")
    if scheme.inputs is not None:
        schemes["inputs=None"] = replace(scheme, inputs=None)
    return {name: Trial(calibrated.with_scheme(own).sparing()) for name, own in schemes.items()}


def _loss_saved(_name: Hashable, scores: Scores, _dataset: Dataset) -> float:
    return -scores.mean_loss


def _repairs_table(evidence: Evidence) -> pd.DataFrame:
    repairs = pd.DataFrame(
        {"repair": name, "loss": scores.mean_loss, **scores.damage_columns(evidence.intact)}
        for name, scores in evidence.scores.items()
    )
    return repairs.assign(removed=1 - share_of(repairs["damage"], repairs["damage"][0]))
