"""What the analyses of outliers mean for someone who has to quantise, prune or probe the model."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from mechfourier.core.result import Result, provenance
from mechfourier.core.verdicts import listed
from mechfourier.outliers.dimensions.found import Outliers
from mechfourier.outliers.massive.activations import ZERO, MassiveActivations
from mechfourier.outliers.massive.patches import HighNormPatches
from mechfourier.outliers.massive.sinks import AttentionSinks
from mechfourier.outliers.massive.weights import SuperWeights
from mechfourier.outliers.quantization.result import QuantizationDamage

_MANY_SINKS = 0.25


class OutlierVerdict(Result):
    """One row for each `topic` of a report on outliers: the `finding`, and the `advice` that follows from it."""

    title = "Verdict"
    glossary: ClassVar = {
        "topic": ("label", "The analysis. Its own section has the evidence."),
        "finding": ("label", "What it found on this data."),
        "advice": ("label", "What to do about it. Where this is empty, nothing follows."),
    }

    def summary(self) -> str:
        advice = [sentence for sentence in self.table["advice"] if sentence]
        return " ".join(advice) or "Nothing that was found on this data calls for special care."


class _Line(NamedTuple):
    finding: str
    advice: str = ""


def outlier_verdict(
    results: Mapping[str, Result], skipped: Mapping[str, str], notes: list[str], **facts: Any
) -> OutlierVerdict:
    """The verdict on a report's results, by their names in it. `skipped` says why any other was not run."""
    rows = []
    for name, (topic, describe) in _TOPICS.items():
        if name in results:
            rows.append((topic, *describe(results[name])))
        elif name in skipped:
            rows.append((topic, f"Not run. {skipped[name]}", ""))
    if isinstance(massive := results.get("massive"), MassiveActivations) and massive.overflows:
        rows.insert(0, ("Half precision", massive.in_fp16(), "Run it in bf16 or fp32, since it overflows in fp16."))
    table = pd.DataFrame(rows, columns=["topic", "finding", "advice"])
    return OutlierVerdict(table=table, provenance=provenance(**facts), notes=notes)


def _dimensions(dims: list[int]) -> str:
    return f"dimension {dims[0]}" if len(dims) == 1 else f"dimensions {listed(dims)}"


def _quantization(result: QuantizationDamage) -> _Line:
    return _Line(result.finding(), result.advice()) if result.advised else _Line(result.advice())


def _super_weights(result: SuperWeights) -> _Line:
    if not result.weights:
        return _Line("None." if (result.table["effect"] == "harmless").all() else "None is confirmed.")
    confirmed = result.table[result.table["confirmed"]]
    entries = listed(f"[{row}, {column}]" for _, row, column in result.weights)
    finding = f"{len(confirmed)} in {result.module}. The worst raises the loss by {confirmed['damage'].max():.2g}."
    return _Line(finding, f"Never prune or clip {entries} of {result.module}.")


def _massive(result: MassiveActivations) -> _Line:
    if not result.dims:
        return _Line("None.")
    zero = result.tests.set_index("condition").loc[ZERO]
    finding = f"{result.location()} Zeroing them changes the loss by {zero['damage']:+.3g}."
    advice = "Leave the massive tokens out of probes, dictionaries and steering vectors (skip_massive=True)"
    if zero["effect"] == "harmful":
        return _Line(finding, f"{advice}, but keep their values in {_dimensions(result.dims)}: the model needs them.")
    return _Line(finding, f"{advice}.")


def _outliers(result: Outliers) -> _Line:
    undecided = f" Undecided: {listed(result.undecided)}." if result.undecided else ""
    if not result.dims:
        return _Line(f"None is confirmed.{undecided}" if undecided else "None.")
    finding = f"{listed(result.dims)}. The worst raises the loss by {result.table['damage'].iloc[0]:.2g}.{undecided}"
    return _Line(finding, f"Do not prune {_dimensions(result.dims)} from the norms.")


def _sinks(result: AttentionSinks) -> _Line:
    if result.rate == 0:
        return _Line("None.")
    finding = f"{result.rate:.0%} of heads sink into {result.target()}."
    if result.rate_without is not None:
        finding += f" With the massive values zeroed, {result.rate_without:.0%} do."
    if result.rate < _MANY_SINKS:
        return _Line(finding)
    if "to_learnt" in result.table:
        return _Line(finding, "Keep the learnt sinks, and do not take a head's attention to tokens to add up to one.")
    return _Line(finding, "Do not read attention to the first token as importance.")


def _patches(result: HighNormPatches) -> _Line:
    if result.table.empty:
        return _Line("None.")
    return _Line(result.summary(), f"Mask the high-norm patches if you use the features of layer {result.layer}.")


_TOPICS: dict[str, tuple[str, Callable[[Any], _Line]]] = {
    "quantization": ("Quantisation", _quantization),
    "super_weights": ("Super weights", _super_weights),
    "massive": ("Massive activations", _massive),
    "outliers": ("Outlier dimensions", _outliers),
    "sinks": ("Attention sinks", _sinks),
    "patches": ("High-norm patches", _patches),
}
