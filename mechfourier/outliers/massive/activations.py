"""Massive activations: where they are, and whether the model needs them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError, check_at_least
from mechfourier.core.massive import RATIO, SIZE, MassiveRule
from mechfourier.core.result import Result
from mechfourier.core.verdicts import check_controls, listed, untested, verdict_sentences
from mechfourier.outliers.massive.overflow import FP16_MAX, largest_outputs, overflow_in_words
from mechfourier.outliers.massive.removal import FLOOR, MassiveEdit, limits_throughout, with_effects
from mechfourier.outliers.massive.survey import MAX_TOKENS, scored_pieces, survey
from mechfourier.plots import massive as plots
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import INTACT, Intervention, Scores, Study

ZERO, MEAN = "set to zero", "set to their mean"
_AT_THEIR_MEAN = {
    "harmless": "they are a constant bias that the model needs",
    "harmful": "the model needs them, and one constant for each layer and dimension is not enough",
    "undecided": "the model needs them, but so little data cannot tell whether they are constant",
}
_LAYERS_SHOWN = 5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MassiveActivations(Result):
    """One row for each massive value: its `layer`, `dim`, `position`, `token` and `value`.

    `median` is the median magnitude in the same layer and sequence, and `ratio` the value's size over it. `example`
    is the text, image or clip, and `piece` numbers the sequences that were run. The table is empty if none is massive.

    Attributes:
        dims: The dimensions that hold a massive value, the largest first. It may be empty.
        layers: For every layer, massive or not: its `largest` magnitude with that one's `dim`, `position`, `median`
            and `ratio`, and the `kurtosis` with and without the massive tokens.
        sources: Each `layer` and `dim` where massive values first appear, and in how many `pieces`.
        limits: Each `layer` and `dim` in which `zeroed` acts, on the values above its `limit`.
        gone: Whether a run under `zeroed` showed that no layer has a massive value left.
        tests: The loss intact, with the values set to zero in every layer, and with them set to their mean.
        draws: The random pushes that zeroing was set against.
        outputs: The `largest` magnitude in the output of every `module`, in the order of the pass.
    """

    title = "Massive activations"
    glossary: ClassVar = {
        "first_layer": ("label", "The first layer after which the dimension holds a massive value."),
        "last_layer": ("label", "The last layer after which it does."),
        "positions": ("label", "Where those values are, the commonest first."),
        "tokens": ("label", "The tokens that hold them, the commonest first."),
        "pieces": ("share", "The share of the sequences that have one."),
        "largest": ("number", "The largest magnitude."),
        "median": ("number", "The median magnitude in the same layer and sequence."),
        "ratio": ("ratio", "The largest magnitude over the median of its layer and sequence."),
        "kurtosis": ("number", "How unevenly the dimensions share the layer's size: 1 is even, and the width is most."),
    }

    dims: list[int]
    layers: pd.DataFrame
    sources: pd.DataFrame
    limits: pd.DataFrame = field(default_factory=pd.DataFrame)
    gone: bool = False
    tests: pd.DataFrame = field(default_factory=pd.DataFrame)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    outputs: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def overflows(self) -> list[str]:
        """The modules whose output is too large for fp16. The first is where a run in fp16 would fail."""
        return [row.module for row in self.outputs.itertuples() if row.largest > FP16_MAX]

    def zeroed(self) -> Intervention:
        """The intervention that sets the massive values to zero in every layer, in any text."""
        if not self.dims:
            raise InputError("No massive activation was found, so there is none to set to zero.")
        return MassiveEdit(self.limits)

    def summary(self) -> str:
        sentences = [self.location(), self.role() if self.dims else "", self.in_fp16() if self.overflows else ""]
        return " ".join(filter(None, sentences))

    def in_fp16(self) -> str:
        """Whether any module's output would overflow fp16, and which, in a sentence."""
        return "" if self.outputs.empty else overflow_in_words(self.outputs)

    def _none_found(self) -> str:
        facts, top = self.provenance, self._nearest().iloc[0]
        return (
            f"The residual has no massive values: none is above {facts['size']:g} and {facts['ratio']:,g} times the "
            f"median. The nearest is {top['largest']:,.4g}, {top['ratio']:,.0f} times the median, in dimension "
            f"{top['dim']:.0f} after layer {top['layer']:.0f}."
        )

    def location(self) -> str:
        """Where the massive values are, in a sentence or two."""
        if not self.dims:
            return self._none_found()
        top = self.overview().iloc[0]
        first, last = top.first_layer, top.last_layer
        layers = f"layer {first}" if first == last else f"layers {first} to {last}"
        more = f" There are more in {listed(self.dims[1:])}." if self.dims[1:] else ""
        return (
            f"Dimension {top.dim} holds massive values of up to {top.largest:,.0f}, at position {top.positions} "
            f"after {layers}.{more}"
        )

    def role(self) -> str:
        """What the two interventions show."""
        tests = self.tests.set_index("condition")
        zero = tests.loc[ZERO]
        zeroing = f"Setting them to zero takes the loss from {tests.loc[INTACT, 'loss']:.3f} to {zero['loss']:.3f}"
        if zero["effect"] != "harmful" and not self.gone:
            return f"{zeroing}. But later layers may write them again, so this cannot tell whether they are needed."
        if zero["effect"] == "harmless":
            return f"{zeroing}, and no layer has one left, so the model does not need them."
        if zero["effect"] == "undecided":
            return f"{zeroing}, but so little data cannot tell whether the model needs them."
        if MEAN in tests.index:
            zeroing += f". With their mean on other data it is {tests.loc[MEAN, 'loss']:.3f}, so "
            zeroing += _AT_THEIR_MEAN[tests.loc[MEAN, "effect"]]
        return f"{zeroing}. {verdict_sentences({'zeroing': zero['verdict']}, beats='random pushes of the same length')}"

    def overview(self) -> pd.DataFrame:
        """One row for each massive dimension. Without any, the layers that come nearest."""
        if not self.dims:
            return self._nearest().drop(columns="kurtosis_without").head(_LAYERS_SHOWN)
        return pd.DataFrame([self._about(dim) for dim in self.dims])

    def figure(self) -> Figure:
        title = f"The residual stream of {self.provenance['model']}"
        return plots.sizes_by_layer(self.layers.assign(limit=self._layer_limits()), title=title)

    def figures(self) -> list[Figure]:
        figures = [self.figure(), plots.kurtosis_by_layer(self.layers, has_massive=bool(self.dims))]
        if self.dims:
            title, changed = "Replacing the massive values", self.tests.iloc[1:]
            figures.append(beside_draws(changed, self.draws, "condition", "damage", title=title))
        return figures

    def _layer_limits(self) -> pd.Series:
        return (self.provenance["ratio"] * self.layers["median"]).clip(lower=self.provenance["size"])

    def _nearest(self) -> pd.DataFrame:
        return self.layers.iloc[(self._layer_limits() / self.layers["largest"]).argsort()]

    def _about(self, dim: int) -> dict[str, Any]:
        own = self.table[self.table["dim"] == dim]
        holders = own.drop_duplicates(["piece", "position"])
        row = {"dim": dim, "first_layer": own["layer"].min(), "last_layer": own["layer"].max()}
        for column in holders.columns.intersection(["position", "token"]):
            row[f"{column}s"] = listed(map(repr, holders[column].value_counts().index.tolist()))
        top = own.loc[own["value"].abs().idxmax()]
        share = own["piece"].nunique() / self.provenance["pieces_used"]
        return row | {"pieces": share, "largest": abs(top["value"]), "ratio": top["ratio"]}


def massive_activations(
    model: Any,
    data: Any,
    *,
    size: float = SIZE,
    ratio: float = RATIO,
    floor: float = FLOOR,
    controls: int | None = None,
    sample: int | None = 32,
    max_tokens: int = MAX_TOKENS,
    seed: int = 0,
) -> MassiveActivations:
    """Find the massive values of the residual stream, then set them to zero and to their mean, in every layer.

    If zeroing them breaks the model and their mean does not, they are a constant bias. The result also says
    whether the output of any module would overflow fp16.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        size: A massive value's magnitude is above this.
        ratio: It is also above this many times the median magnitude in its layer and sequence.
        floor: The least rise in loss that counts as harm.
        controls: How many random pushes a harmful zeroing is set against. By default, as the verdict needs.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length. Each piece has a first token of its own.
        seed: Fixes the sample, the masks and the controls.
    """
    study, rule = scored_pieces(model, data, sample, max_tokens, seed), MassiveRule(size, ratio)
    check_at_least("floor", floor, 0)
    check_controls(controls)
    found = survey(study, rule)
    result = MassiveActivations(
        table=found.values,
        dims=found.dims(),
        layers=found.layers,
        sources=found.sources(),
        outputs=largest_outputs(study),
        provenance=study.provenance(size=size, ratio=ratio, floor=floor, controls=controls),
        notes=study.notes,
    )
    if not result.dims:
        return result

    limits, gone = limits_throughout(study, found, rule)
    weigh = partial(study.weigh, {ZERO: MassiveEdit(limits)}, label="Zeroing massive values")
    evidence = weigh(controls=0)
    if with_effects(evidence.table(), floor)["effect"][1] == "harmful" and controls != 0:
        evidence = weigh(controls=controls)
    at_mean, notes = _at_their_mean(study, rule, limits)
    tests = with_effects(pd.DataFrame([*evidence.table().to_dict("records"), *at_mean]), floor)
    tests.loc[0, "effect"] = ""
    return replace(result, limits=limits, gone=gone, tests=tests, draws=evidence.draws(), notes=evidence.notes + notes)


def _at_their_mean(study: Study, rule: MassiveRule, limits: pd.DataFrame) -> tuple[list[dict[str, Any]], list[str]]:
    """The row of that test if it can be made, and any notes. Each half of the data gets the means of the other."""
    try:
        halves = study.split(share=0.5)
    except InputError:
        return [], ["There is only one example, so there is no mean on other data to try."]
    values = [survey(half, rule).values for half in halves]
    if any(own.empty for own in values):
        return [], ["Only one half of the data has massive values, so there is no mean on other data to try."]
    scores, skipped = [], 0
    for half, own, other in zip(halves, values, reversed(values), strict=True):
        means = other.groupby(["layer", "dim"], as_index=False).agg(replacement=("value", "mean"))
        skipped += len(own) - len(own.merge(means))
        scores.append(half.weigh({MEAN: MassiveEdit(limits.merge(means))}, controls=0, label="At their mean").scores)
    intact, at_mean = (_joined([own[name] for own in scores]) for name in (INTACT, MEAN))
    note = f"{skipped} massive values have no counterpart in the other half of the data, and were not set to a mean."
    row = {"condition": MEAN, **at_mean.columns(), **at_mean.change_columns(intact), **untested()}
    return [row], [note] if skipped else []


def _joined(parts: list[Scores]) -> Scores:
    totals = ("loss", "count", "hits", "trials")
    return Scores(**{name: torch.cat([getattr(own, name) for own in parts]) for name in totals}, others={})
