"""`quantization_damage`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from reprlib import repr as brief
from typing import Any

import pandas as pd

from mechfourier.core.edit import Indices, as_indices, as_list, check_below
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.verdicts import check_controls
from mechfourier.interventions import as_format
from mechfourier.outliers.massive.survey import scored_pieces
from mechfourier.outliers.quantization.cause import confirmation, roles_of
from mechfourier.outliers.quantization.channels import ranges_of
from mechfourier.outliers.quantization.ladder import FULL, Ladder
from mechfourier.outliers.quantization.measures import Judge
from mechfourier.outliers.quantization.repairs import Comparison, Repair, repairs_of
from mechfourier.outliers.quantization.result import QuantizationDamage
from mechfourier.study import Study

SAMPLE = 512
_FOR_A_SIZE = ("Q4_0", "Q5_0", "Q8_0")
_MOST_LAYERS = 10_000
_FIRST_TEXTS, _FIRST_EXAMPLES, _GROWTH = 16, 64, 4
_COSTLY = 0.01  # As a share of the whole damage.
_UNCHECKED = "With no tokens or classes to predict, it was not checked that the model beats chance."
_IN_EXPORTS = {"inputs": "token", "input_bits": None, "smooth": True}
"""The options under which an exported recipe is the one that was scored. Smoothing is a step before it."""


def quantization_damage(
    model: Any,
    data: Any,
    *,
    formats: Any = None,
    mean_bits: float | None = None,
    budget: float | None = None,
    held_out: Any = None,
    keep: str | Iterable[str] = (),
    tied: bool | None = None,
    max_spared: int | None = None,
    bits: int | None = None,
    inputs: str | None = "token",
    input_bits: int | None = None,
    calibration: Any = None,
    dims: Indices | None = None,
    candidates: int | None = 12,
    controls: int | None = None,
    sample: int | None = SAMPLE,
    max_tokens: int | None = 128,
    seed: int = 0,
) -> QuantizationDamage:
    """A format for each linear layer, for a size or for a budget of damage; what it costs; and why those layers.

    One backward pass scores every layer in every format, and bits go where they lower that score most. The recipe is
    scored on held-out data beside each uniform format, a rule of thumb, random recipes of its size and the repairs that
    cost no bits. The cheapest that works is advised. With no options, it is for int8 weights and inputs.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, chats, labelled examples, images or audio.
        formats: Those that a layer may take, as in `mf.quantized`, with None for full precision. A lone format is set
            against full precision. By default "int8", or with `mean_bits` "Q4_0", "Q5_0" and "Q8_0".
        mean_bits: The size: the mean bits of a weight in the layers that are rounded, scales included. Full precision
            counts as 16.
        budget: In place of a size, the damage that you accept. By default a KL divergence of 0.05 over tokens, and 0.01
            of any other measure.
        held_out: The data on which the repairs are scored. By default, a random half of `data` or more.
        keep: Layers that stay in full precision throughout, named as in `mf.quantized`.
        tied: Give q, k and v one format, and gate and up one. By default, where the formats are those of vLLM.
        max_spared: The most layers that may get more than the smallest format.
        bits: In place of `formats`, integers of this many bits.
        inputs: Where a format rounds inputs, "token" gives each token its own scale, "tensor" gives each layer one, and
            None leaves them alone.
        input_bits: Round the inputs to integers of this many bits.
        calibration: The data on which the inputs' ranges are measured. By default, that which chooses the recipe. Texts
            that are also held out neither calibrate nor choose.
        dims: The outlier dimensions, from `find_outliers`. By default, those that the norms' weights point to.
        candidates: How many of the screen's top layers are measured alone, and explained. None is all of them.
        controls: How many random recipes are drawn. By default, as many as the verdict needs.
        sample: Use at most this many pieces of each kind of data, and no more than the advice needs. None allows all.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the split, the masks, the screen and the controls.
    """
    formats = formats_for(formats, mean_bits, budget, bits)
    check_count("max_spared", max_spared or 0, 0, _MOST_LAYERS)
    check_count("candidates", candidates or 0, 0, _MOST_LAYERS)
    check_controls(controls)
    study_of = partial(scored_pieces, model, sample=sample, max_tokens=max_tokens, seed=seed)
    study = study_of(data)
    if any(label.startswith("<quantized") for label in study.provenance()["active"]):
        raise InputError("quantization_damage does its own rounding. Call it outside the block of mf.quantized.")
    outliers = None if dims is None else as_indices("dims", dims)
    check_below("dims", outliers or (), study.parts.d_model)
    ladder = Ladder.of(study, formats, mean_bits, keep, tied, inputs=inputs, input_bits=input_bits)
    choosing, rounds = _split(study, None if held_out is None else study_of(held_out))
    calibrating = choosing if calibration is None else _without(study_of(calibration), rounds[-1], "calibration=")
    judge, ladder = Judge.of(choosing, rounds[0]), replace(ladder, ranges=ranges_of(calibrating))

    scores = ladder.scores(choosing)
    recipes = ladder.menu.greedy(scores, mean_bits, max_spared)
    budget = float(budget or judge.measure.budget) if mean_bits is None else math.nan
    mix = ladder.smallest_within(budget, judge, choosing, recipes) if mean_bits is None else recipes[-1]
    repairs = repairs_of(ladder, mix, mean_bits)
    comparison = Comparison(ladder, judge, repairs, mean_bits, budget, judge.chance(choosing))
    scored, decided, testing = comparison.decide(rounds)
    draws, tested = comparison.against_random(rounds[0], controls)
    recipe, changes = repairs.get(decided.repair, Repair(mix))

    table = ladder.ranked(judge, choosing, scores, candidates)
    costly = table["module"][table["share"] >= _COSTLY] if scored["damage"].iloc[0] >= judge.measure.floor else []
    roles = roles_of(ladder, choosing, list(costly), outliers)
    channels = {name: role.channels for name, role in roles.items()}
    table["role"] = [str(roles.get(name, "")) for name in table["module"]]
    table = table.assign(format=table["module"].map(recipe), spared=table["module"].map(recipe) != ladder.smallest)
    return QuantizationDamage(
        table=table,
        recipe={name: None if own == FULL else own for name, own in recipe.items()},
        spared=table[table["spared"]].sort_values("screen", ascending=False)["module"].tolist(),
        advised=decided.repair,
        repairs=scored.reset_index(names="repair"),
        draws=draws,
        budget=budget,
        p_value=float(tested["p_value"]),
        verdict=tested["verdict"],
        channels=channels,
        cause=confirmation(ladder, judge, rounds[0], channels, controls) if channels else pd.DataFrame(),
        provenance=study.provenance(
            scheme=ladder.smallest + " and one scale for each layer's input" * ladder.is_static,
            formats=list(ladder.formats),
            mean_bits=mean_bits,
            options={name: own for name, own in {**ladder.options, **changes}.items() if own != _IN_EXPORTS[name]},
            measure=judge.measure.name,
            agreeing=judge.measure.agreeing,
            withheld=decided.reason,
            tool=ladder.tool,
            model_type=study.parts.model_type,
            keep=[own.name for own in study.parts.linear_layers() if own.name not in recipe],
            choosing_pieces=len(choosing),
            calibration_pieces=len(calibrating),
            held_out_pieces=len(testing),
            search={"max_spared": max_spared, "candidates": candidates, "controls": controls, "tied": tied},
        ),
        notes=list(dict.fromkeys(choosing.notes + testing.notes + [_UNCHECKED] * (comparison.chance is None))),
    )


def formats_for(
    formats: Any = None, mean_bits: float | None = None, budget: float | None = None, bits: int | None = None
) -> list[Any]:
    """The formats to choose from, after every check of the goal that needs no model."""
    for name, value in {"mean_bits": mean_bits, "budget": budget}.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf):
            raise InputError(f"{name}={brief(value)} must be a number above 0.")
    for pair, values in {"mean_bits= or budget=": (mean_bits, budget), "formats= or bits=": (formats, bits)}.items():
        if all(value is not None for value in values):
            raise InputError(f"Give {pair}, not both.")
    if formats is None:
        formats = _FOR_A_SIZE if mean_bits is not None and bits is None else f"int{8 if bits is None else bits}"
    return [None if own is None else as_format(own) for own in as_list("formats", formats)]


def _split(study: Study, held_out: Study | None) -> tuple[Study, list[Study]]:
    """The pieces that choose, and ever more of those that test. A piece of a language model's is many predictions."""
    if held_out is None and len(study) < 2:
        raise InputError("Layers are chosen on some data and scored on other data. Give more, or pass held_out=.")
    choosing, testing = study.split(share=0.5) if held_out is None else (study, held_out)
    sizes = [_FIRST_TEXTS if study.objective == "next-token" else _FIRST_EXAMPLES]
    while sizes[-1] < len(testing):
        sizes.append(_GROWTH * sizes[-1])
    return _without(choosing, testing, "data").at_most(sizes[0]), [testing.at_most(size) for size in sizes]


def _without(study: Study, held_out: Study, name: str) -> Study:
    """A study without the pieces of text that are also held out, which would score too well."""
    if study.parts.modality != "text":
        return study
    held = set(map(tuple, held_out.token_ids))
    if not (rows := [row for row, ids in enumerate(study.token_ids) if tuple(ids) not in held]):
        raise InputError(f"All of {name} is also held out to score the repairs. Give other texts for one of them.")
    return study.take(rows)
