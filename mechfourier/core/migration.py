"""Results that were saved in format 1, as today's classes hold them."""

from collections.abc import Callable
from math import nan
from typing import Any

import numpy as np
import pandas as pd

from mechfourier.core.changes import Change, Saved, changed
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import FOUND, NOT_FOUND, UNDECIDED, UNTESTED, q_values


def _unmeasured(*columns: str) -> dict[str, float]:
    return dict.fromkeys(columns, nan)


def _draw_count(saved: Saved) -> int:
    numbers = saved.get("draws", pd.DataFrame()).get("draw", ())
    return int(max(numbers)) + 1 if len(numbers) else saved["provenance"].get("controls", 19)


def _judged(name: str = "table", effect: str = "damage") -> Callable[[Saved], pd.DataFrame]:
    """Gives one of a result's tables the `q_value` and the `verdict` that follow from its p-values and intervals."""

    def judged(saved: Saved) -> pd.DataFrame:
        table = saved[name]
        p, low = (table.get(column, pd.Series(nan, table.index)) for column in ("p_value", f"{effect}_low"))
        q = pd.Series(q_values(p.mask(p.notna() & (low <= 0), 1.0).tolist()), table.index, float)
        is_unbeaten = np.isclose(p, 1 / (1 + _draw_count(saved))) & ~(low <= 0)
        verdict = np.select([q.isna(), q <= LEVEL, is_unbeaten], [UNTESTED, FOUND, UNDECIDED], NOT_FOUND)
        return table.assign(p_value=p, q_value=q, verdict=verdict)

    return judged


def _with_outlier_verdicts(saved: Saved) -> pd.DataFrame:
    table = saved["table"]
    if "verdict" in table or not saved["confirmed"]:
        return table
    cases = [table["role"] != "candidate", table["outlier"], table["damage_high"] > saved["provenance"]["threshold"]]
    return table.assign(verdict=np.select(cases, ["", "outlier", "undecided"], "not one"))


def _as_evidence(name: str, kind: str, effect: str = "damage") -> Callable[[Saved], pd.DataFrame]:
    """Judges a table whose `control_` columns, or whose row "random", were always of one kind of control."""

    def evidence(saved: Saved) -> pd.DataFrame:
        table = _judged(name, effect)(saved)
        if "removed" in table:
            missing = {
                "damage": table["loss"] - table["loss"][0],
                "accuracy_change": table["accuracy"] - table["accuracy"][0],
            }
            if name != "table":
                missing |= {f"control_{measure}": [nan, table[measure][2], nan] for measure in ("accuracy", "loss")}
            table = changed(table, {}, missing)
        is_tested = table["p_value"].notna()
        return table.assign(control=np.where(is_tested, kind, ""), draws=is_tested * _draw_count(saved))

    return evidence


def _with_excluded_verdicts(saved: Saved) -> pd.DataFrame:
    table = _judged(effect="")(saved)
    excluded = _judged()(saved | {"table": pd.DataFrame({"p_value": table.get("excluded_p_value", table["p_value"])})})
    return table.assign(**excluded.add_prefix("excluded_"))


def _with_removal_verdicts(saved: Saved) -> pd.DataFrame:
    removal = saved["table"].assign(p_value=saved["table"]["removal_p_value"])
    return saved["table"].assign(removal_verdict=_judged()(saved | {"table": removal})["verdict"])


def _with_effect(measure: str) -> Callable[[Saved], pd.DataFrame]:
    return lambda saved: saved["draws"].rename(columns={"effect": measure})


def _with_silenced_neurons(saved: Saved) -> pd.DataFrame:
    if (removal := saved["removal"]).empty:
        return removal
    return _as_evidence("removal", "units")(saved | {"removal": removal.rename(columns={"removed": "condition"})})


def _with_top_share(saved: Saved) -> dict[str, Any]:
    facts = saved["provenance"]
    return facts | {"held_out_share": facts.get("held_out_share", saved["table"]["share"][: facts["top"]].sum())}


def _by_hardest_control(name: str, effect: str = "damage") -> Callable[[Saved], pd.DataFrame]:
    """Judges a table that had columns for each kind of control, which repeat the draws."""
    return lambda saved: _judged(name, effect)(saved).drop(columns=_BY_CONTROL, errors="ignore")


def _with_tested_controls(saved: Saved) -> dict[str, Any]:
    columns = saved["tested"].filter(_BY_CONTROL).to_dict("list")
    return saved["provenance"] | ({"retired": columns} if columns else {})


def _mean_cosine_as_draw(saved: Saved) -> pd.DataFrame:
    return saved["table"][["layer"]].assign(draw=0, cosine=saved["table"]["without_random"]).dropna()


def _with_what_was_removed(saved: Saved) -> pd.DataFrame:
    dims = saved["provenance"]["dims"]
    return saved.get("draws", pd.DataFrame()).assign(removed="together" if len(dims) > 1 else str(dims[0]), layer=nan)


def _noted(note: str, when: Callable[[Saved], bool] = bool) -> Callable[[Saved], list[str]]:
    """For a number that was measured otherwise than today's summary says."""
    return lambda saved: [*saved["notes"], note] if when(saved) else saved["notes"]


def _with_unmeasured_metric(saved: Saved) -> pd.DataFrame:
    return saved["draws"].assign(metric=nan, metric_change=nan) if "metric" in saved["table"] else saved["draws"]


def _marked_random(name: str) -> Callable[[Saved], pd.DataFrame]:
    return lambda saved: saved[name].rename(columns=_RANDOM)


def _with_embedding_p_values(saved: Saved) -> pd.DataFrame:
    return changed(saved["embeddings"], _RANDOM, {"p_value": nan})


_RANDOM = {"control": "random"}


def _without_advice(saved: Saved) -> dict[str, Any]:
    withheld = "this file was judged by the loss, which can hide damage, so run it again"
    return saved["provenance"] | {"measure": "rise in loss", "withheld": withheld}


_BY_LOSS = "In this file the p-values and the verdicts are those of the loss, and not of the metric."
_WITHOUT_TOKENS = "In this file no reading was set against the prompt's own tokens. Run it again before you cite one."
_FIRST_LAYER = "In this file the values were removed only where they first appear. Later layers may have restored them."
_BY_CONTROL = [
    name
    for kind in ("dims", "push")
    for name in (f"p_{kind}", *(f"{kind}_damage{end}" for end in ("", "_min", "_max")))
]
_GAIN = _unmeasured("gain", "gain_low", "gain_high")

CHANGES: dict[str, Change] = {
    "Sweep": Change(
        rewritten={
            "table": _judged(),
            "draws": _with_unmeasured_metric,
            "notes": _noted(_BY_LOSS, lambda saved: "metric" in saved["table"]),
        }
    ),
    "MassiveActivations": Change(
        new_fields={"limits": lambda saved: saved["sources"]},
        rewritten={"tests": _judged("tests"), "notes": _noted(_FIRST_LAYER, lambda saved: not saved["tests"].empty)},
    ),
    "Ablation": Change(rewritten={"table": _as_evidence("table", "directions")}),
    "CausalMap": Change(
        columns=_RANDOM,
        rewritten={
            "table": lambda saved: _as_evidence("table", "directions")(saved).assign(
                accuracy_change=saved["table"]["accuracy"] - saved["provenance"]["intact_accuracy"]
            ),
            "draws": lambda saved: saved.get("draws", pd.DataFrame()).assign(random=False),
            "residues": _marked_random("residues"),
        },
    ),
    "SteeringTest": Change(
        new_fields={"draws": pd.DataFrame(columns=["layer", "shift"])},
        rewritten={"table": _as_evidence("table", "components")},
        retired=["p_value"],
    ),
    "MinimalPeriods": Change(rewritten={"table": _with_excluded_verdicts}),
    "PeriodNeurons": Change(
        columns={"zeroed": "silenced"},
        rewritten={
            "removal": _as_evidence("removal", "units"),
            "provenance": _with_top_share,
            "notes": _noted("In this file the neurons were zeroed, and not held at their means."),
        },
    ),
    "Overlap": Change(rewritten={"table": _as_evidence("table", "dims"), "scores": _as_evidence("scores", "dims")}),
    "ErrorAnalysis": Change(rewritten={"table": _judged()}),
    "SinglePassAnalysis": Change(new_columns={"shuffled_median_error": nan}, rewritten={"table": _judged()}),
    "SuperWeights": Change(rewritten={"table": _judged()}),
    "Outliers": Change(retired=["together", "p_value"], rewritten={"table": _with_outlier_verdicts}),
    "Damage": Change(retired=_BY_CONTROL, rewritten={"table": _judged()}),
    "LayerDamage": Change(
        new_fields={"tested": pd.DataFrame()},
        rewritten={"tested": _by_hardest_control("tested"), "provenance": _with_tested_controls},
    ),
    "RemovalTable": Change(
        retired=["p_dims", "p_push"],
        new_columns=_unmeasured("chance", "found_in"),
        rewritten={"table": _judged(), "draws": _with_what_was_removed},
    ),
    "PredictionFrequency": Change(rewritten={"means": _by_hardest_control("means", "shift")}),
    "PredictionTags": Change(
        new_fields={"p_values": lambda saved: saved["table"][["removed"]].drop_duplicates()},
        rewritten={"p_values": _by_hardest_control("p_values")},
    ),
    "QuantizationDamage": Change(
        retired=["steps", "loss"],
        new_columns={"format": lambda table: np.where(table["spared"], "full precision", "rounded"), "role": ""},
        new_fields={"recipe": {}, "advised": "", "channels": {}, "cause": pd.DataFrame()},
        rewritten={
            "repairs": lambda saved: saved["repairs"].assign(mean_bits=nan, agreement=nan),
            "provenance": _without_advice,
        },
    ),
    "AttentionMaps": Change(fields={"p_values": None}),
    "Anisotropy": Change(
        columns=dict.fromkeys(["without_random_min", "without_random_max"]), new_fields={"draws": _mean_cosine_as_draw}
    ),
    "PositionProfile": Change(columns=_RANDOM, rewritten={"embeddings": _with_embedding_p_values}),
    "FrequencyCorrelation": Change(columns=_RANDOM),
    "FrequencyGeometry": Change(columns=_RANDOM),
    "AttentionCorrelation": Change(columns=_RANDOM, rewritten={"by_layer": _marked_random("by_layer")}),
    "PlaneEffects": Change(
        new_columns={"q_value": nan},
        rewritten={"table": _with_removal_verdicts, "draws": _with_effect("moved"), "notes": _noted(_WITHOUT_TOKENS)},
    ),
    "PeriodEffects": Change(rewritten={"table": _judged(effect="followed"), "draws": _with_effect("followed")}),
    "PlaneWriters": Change(rewritten={"removal": _with_silenced_neurons}),
    "ModularAnalysis": Change(columns={"control": "control_value"}, rewritten={"table": _judged()}),
    "Planes": Change(new_columns=_unmeasured("token_r2") | _GAIN, rewritten={"notes": _noted(_WITHOUT_TOKENS)}),
    "Probes": Change(
        new_columns=_unmeasured("p_value", "token_kappa")
        | _GAIN
        | {"readable": lambda table: (table["kappa"] >= 0.5) & ~(table["p_value"] > 0.05)},
        rewritten={"notes": _noted(_WITHOUT_TOKENS)},
    ),
}


def from_format_1(kind: str, saved: Saved) -> Saved:
    """The fields of such a result, as its class holds them."""
    return CHANGES.get(kind, Change()).applied_to(saved)
