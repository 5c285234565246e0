"""Massive activations: where they are, and whether the model needs them."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.engine.massive import RATIO, SIZE, MassiveRule, check_at_least
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import INTACT, Scores, score
from mechfourier.evaluation.evidence import Evidence, Trial, trial_of, weigh
from mechfourier.evaluation.verdicts import verdict
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import backend_of
from mechfourier.outliers.massive.removal import FLOOR, MassiveEdit, effect_of, limits_throughout, with_controls
from mechfourier.outliers.massive.survey import Survey, survey
from mechfourier.plots import massive as plots
from mechfourier.plots.evidence import beside_draws

ZERO, MEAN = "set to zero", "set to their mean"
_MOST_NAMED = 3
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
        sources: Each `layer` and `dim` where massive values first appear, in how many `pieces`, and above what `limit`.
        limits: Each `layer` and `dim` in which `zeroed` acts, on the values above its `limit`.
        gone: Whether a run under `zeroed` showed that no layer has a massive value left.
        tests: The loss intact, with the values set to zero in every layer, and with them set to their mean.
        draws: The random pushes that zeroing was set against.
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

    def zeroed(self) -> Intervention:
        """The intervention that sets the massive values to zero in every layer, in any text."""
        if not self.dims:
            raise InputError("No massive activation was found, so there is none to set to zero.")
        return MassiveEdit(self.limits)

    def summary(self) -> str:
        if not self.dims:
            facts, top = self.provenance, self._nearest().iloc[0]
            return (
                f"Massive activations: none above {facts['size']:g} and {facts['ratio']:,g} times the median. "
                f"The nearest is {top['largest']:,.4g}, {top['ratio']:,.0f} times the median, in dimension "
                f"{top['dim']:.0f} after layer {top['layer']:.0f}."
            )
        return f"{self.location()} {self.role()}"

    def location(self) -> str:
        """Where the massive values are, in a sentence."""
        parts = []
        for row in self.overview().head(_MOST_NAMED).itertuples():
            layers = f"layers {row.first_layer} to {row.last_layer}"
            if row.first_layer == row.last_layer:
                layers = f"layer {row.first_layer}"
            parts.append(f"dimension {row.dim} at position {row.positions} after {layers}, up to {row.largest:,.0f}")
        if len(self.dims) > _MOST_NAMED:
            parts.append(f"and {len(self.dims) - _MOST_NAMED} more")
        return f"Massive: {'; '.join(parts)}."

    def role(self) -> str:
        """What the two interventions show."""
        tests = self.tests.set_index("condition")
        intact, zero = tests.loc[INTACT], tests.loc[ZERO]
        zeroing = f"Set to zero, they take the loss from {intact['loss']:.3f} to {zero['loss']:.3f}"
        if zero["effect"] != "harmful" and not self.gone:
            return f"{zeroing}. But later layers may write them again, so this cannot tell whether they are needed."
        if zero["effect"] == "harmless":
            return f"{zeroing}, and no layer has one left: the model does not need them."
        if zero["effect"] == "undecided":
            return f"{zeroing}, but the data is too little to tell whether the model needs them."
        controls = verdict({"zeroing": zero["p_value"]}, beats="random pushes of the same length")
        if MEAN not in tests.index:
            return f"{zeroing}. {controls}"
        meaning = {
            "harmless": "they are a constant bias that the model needs",
            "harmful": "the model needs them, and one constant for each dimension is not enough",
            "undecided": "the model needs them, but the data is too little to tell whether they are constant",
        }[tests.loc[MEAN, "effect"]]
        return f"{zeroing}; at their mean on other data it is {tests.loc[MEAN, 'loss']:.3f}: {meaning}. {controls}"

    def overview(self) -> pd.DataFrame:
        """One row for each massive dimension. Without any, the layers that come nearest."""
        if not self.dims:
            return self._nearest().drop(columns="kurtosis_without").head(_LAYERS_SHOWN)
        return pd.DataFrame([self._about(dim) for dim in self.dims])

    def figure(self) -> Figure:
        facts = self.provenance
        limits = (facts["ratio"] * self.layers["median"]).clip(lower=facts["size"])
        return plots.sizes_by_layer(self.layers.assign(limit=limits), title=f"The residual stream of {facts['model']}")

    def figures(self) -> list[Figure]:
        figures = [self.figure(), plots.kurtosis_by_layer(self.layers, has_massive=bool(self.dims))]
        if self.dims:
            title, changed = "Replacing the massive values", self.tests.iloc[1:]
            figures.append(beside_draws(changed, self.draws, "condition", "damage", label="rise in loss", title=title))
        return figures

    def _nearest(self) -> pd.DataFrame:
        facts = self.provenance
        nearness = self.layers["largest"] / (facts["ratio"] * self.layers["median"]).clip(lower=facts["size"])
        return self.layers.loc[nearness.sort_values(ascending=False).index]

    def _about(self, dim: int) -> dict[str, Any]:
        own = self.table[self.table["dim"] == dim]
        holders = own.drop_duplicates(["piece", "position"])
        row = {"dim": dim, "first_layer": own["layer"].min(), "last_layer": own["layer"].max()}
        row["positions"] = _commonest(holders["position"])
        if "token" in own:
            row["tokens"] = _commonest(holders["token"])
        top = own.loc[own["value"].abs().idxmax()]
        share = own["piece"].nunique() / self.provenance["pieces_used"]
        return row | {"pieces": share, "largest": abs(top["value"]), "ratio": top["ratio"]}


def _commonest(values: pd.Series) -> str:
    ranked = values.value_counts().index.tolist()
    named = ", ".join(map(repr, ranked[:_MOST_NAMED]))
    return f"{named} and {len(ranked) - _MOST_NAMED} more" if len(ranked) > _MOST_NAMED else named


def massive_activations(
    model: Any,
    data: Any,
    *,
    size: float = SIZE,
    ratio: float = RATIO,
    floor: float = FLOOR,
    controls: int = DRAWS,
    sample: int | None = 32,
    max_tokens: int = 64,
    seed: int = 0,
) -> MassiveActivations:
    """Find the massive values of the residual stream, then set them to zero and to their mean, in every layer.

    If zeroing them breaks the model and their mean does not, they are a constant bias.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        size: A massive value's magnitude is above this.
        ratio: It is also above this many times the median magnitude in its layer and sequence.
        floor: The least rise in loss that counts as harm.
        controls: How many random pushes zeroing is set against. They are drawn only if it does harm.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length. Each piece has a first token of its own.
        seed: Fixes the sample, the masks and the controls.
    """
    backend, rule, draws = backend_of(model), MassiveRule(size, ratio), Draws(controls, seed)
    check_at_least("floor", floor, 0)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed)
    found = survey(samples, rule)
    sizes = found.values["value"].abs().groupby(found.values["dim"]).max()
    options = {"size": size, "ratio": ratio, "floor": floor, "controls": controls, "max_tokens": max_tokens}
    result = MassiveActivations(
        table=found.values.drop(columns="limit").rename(columns={"row": "piece"}),
        dims=sizes.sort_values(ascending=False).index.tolist(),
        layers=found.layers,
        sources=found.sources(),
        provenance=provenance(**samples.facts(), **options),
        notes=list(samples.notes),
    )
    if not result.dims:
        return result

    limits, gone = limits_throughout(samples, found, rule)
    result = replace(result, limits=limits, gone=gone)
    zeroing = trial_of(backend, [result.zeroed()], draws)
    evidence = weigh(samples, {ZERO: Trial(zeroing.condition)}, "Zeroing massive values")
    if effect_of(evidence.row(ZERO), floor) == "harmful":
        evidence = with_controls(evidence, [ZERO], zeroing.controls, "Random pushes")
    at_mean, mean_notes = _at_their_mean(samples, found, limits)
    if at_mean is not None:
        evidence = replace(evidence, scores=evidence.scores | {MEAN: at_mean})
    notes = result.notes + mean_notes + evidence.notes()
    return replace(result, tests=_tests_table(evidence, floor), draws=evidence.draws_table(), notes=notes)


def _at_their_mean(samples: Samples, found: Survey, limits: pd.DataFrame) -> tuple[Scores | None, list[str]]:
    """Every row's scores, and any notes. Each half of the texts is given the means of the other half."""
    texts = pd.Series(samples.origin if len(set(samples.origin)) > 1 else range(len(samples)))
    is_odd = texts.rank(method="dense") % 2 == 1
    halves = [texts.index[is_odd].tolist(), texts.index[~is_odd].tolist()]
    parts, skipped = [], 0
    for own, other in (halves, halves[::-1]):
        means = found.values[found.values["row"].isin(other)].groupby(["layer", "dim"])["value"].mean()
        sources = limits.merge(means.rename("replacement").reset_index())
        if sources.empty:
            return None, ["Only one half of the data has massive values, so there is no mean on other data to try."]
        needed = found.values.query("row in @own").merge(sources, "left", ["layer", "dim"])
        skipped += int(needed["replacement"].isna().sum())
        condition = [MassiveEdit(sources)._bind(samples.backend)]
        parts.append(score(samples.take(own), {MEAN: condition}, "Massive values at their mean")[MEAN])
    order = torch.tensor(halves[0] + halves[1]).argsort()
    totals = [torch.cat([getattr(part, name) for part in parts])[order] for name in ("loss", "count", "hits", "trials")]
    note = f"{skipped} massive values have no counterpart in the other half of the data, and were not set to a mean."
    return Scores(totals[0], totals[1], totals[2], totals[3]), [note] if skipped else []


def _tests_table(evidence: Evidence, floor: float) -> pd.DataFrame:
    rows = []
    for name in (INTACT, *evidence.scores):
        row = evidence.row(name)
        effect = "" if name == INTACT else effect_of(row, floor)
        rows.append({"condition": name, **row, "effect": effect, "p_value": evidence.p_value(name)})
    return pd.DataFrame(rows)
