"""Attention sinks: heads that attend to the first token, whatever it is, or to a learnt sink that is no token."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Condition
from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.engine.massive import RATIO, SIZE, MassiveRule, check_at_least
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.forward import read
from mechfourier.models.precision import widened
from mechfourier.outliers.massive.removal import MassiveEdit, limits_throughout
from mechfourier.outliers.massive.survey import Survey, survey
from mechfourier.plots import charts

_SHORTEST = 16
"""In a shorter text, even attention gives the first token nearly as much as a sink does."""
_ROUNDING = 0.01  # In half precision, a head's attention adds up to one only this nearly.
_INTACT, _WITHOUT = "intact", "massive values zeroed"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionSinks(Result):
    """For each `layer` and `head`: its mean `attention` to the first token, and the share of texts in which it `sinks`.

    If the model has learnt sinks, as gpt-oss does, `to_learnt` is the attention that goes to no token. If it has
    massive activations, `to_massive` is the attention to the tokens that hold them, and `attention_without` and
    `sinks_without` are measured with them zeroed in every layer.

    Attributes:
        rate: The share of heads that sink, taken for each text and averaged.
        rate_without: The same with the massive values zeroed. None if there are none.
        rates: Both rates with their intervals, and the paired `change`.
        even: What a head that attends evenly would give the first token.
    """

    title = "Attention sinks"
    glossary: ClassVar = {
        "rate": ("share", "The share of heads whose mean attention to a sink is above the threshold."),
        "change": ("share", "Its change from the intact model, on the same data."),
        "attention": ("share", "The mean attention to the first token, over all heads."),
    }

    rate: float
    rate_without: float | None
    rates: pd.DataFrame
    even: float

    def target(self) -> str:
        """What the heads could sink into."""
        return "the first token or a learnt sink" if "to_learnt" in self.table else "the first token"

    def summary(self) -> str:
        threshold = f"more than {self.provenance['threshold']:.0%} of their attention"
        found = f"{self.rate:.1%} of heads give {self.target()} {threshold}."
        if self.rate == 0:
            found = f"Attention sinks: none. No head stands out for its attention to {self.target()}."
        first = self.table["attention"].mean()
        found += f" The first token gets {first:.1%}, and even attention would give it {self.even:.1%}."
        if "to_learnt" in self.table:
            found += f" The learnt sinks get {self.table['to_learnt'].mean():.1%}."
        if self.rate_without is None:
            return found
        change = self.rates.iloc[1]
        is_clear = change["change_high"] < 0 or change["change_low"] > 0
        without = f"With the massive values zeroed, {self.rate_without:.1%} of heads sink"
        if not is_clear:
            without += ", which is no clear change"
        return f"{found} {without}. The massive tokens get {self.table['to_massive'].mean():.1%} of all attention."

    def overview(self) -> pd.DataFrame:
        """The rates."""
        return self.rates

    def figure(self) -> Figure:
        names = {"attention": "first token", "to_learnt": "learnt sink"}
        names["attention_without"] = f"first token, {_WITHOUT}"
        panels = {column: name for column, name in names.items() if column in self.table}
        return charts.heatmaps(
            charts.series(self.table, panels, "share"),
            "layer",
            "head",
            "share",
            facet="series",
            labels={"share": "attention"},
            title=f"{self.title} in {self.provenance['model']}",
        )


def attention_sinks(
    model: Any,
    data: Any,
    *,
    threshold: float = 0.3,
    size: float = SIZE,
    ratio: float = RATIO,
    sample: int | None = 32,
    max_tokens: int = 64,
    seed: int = 0,
) -> AttentionSinks:
    """Gu et al.'s sink rate, and what becomes of it without the massive values.

    Args:
        model: A TransformerLens model.
        data: Texts, images or audio. An image's first token is its class token.
        threshold: A head sinks in a text if its mean attention to the first token, or to a learnt sink, is above this.
        size: The least magnitude of a massive value, as in `massive_activations`.
        ratio: The least ratio of a massive value to the median, as in `massive_activations`.
        sample: Use this many texts, drawn at random. None uses all.
        max_tokens: Only this many tokens from the start of each text are read, since the rate depends on the length.
        seed: Fixes the sample.
    """
    backend, rule = backend_of(model), MassiveRule(size, ratio)
    check_at_least("threshold", threshold, 0)
    if not 0 < threshold < 1:
        raise InputError(f"threshold={threshold!r} is a share of a head's attention, so it lies between 0 and 1.")
    check_count("max_tokens", max_tokens, _SHORTEST)
    samples = _openings(backend, data, sample, max_tokens, seed)
    found = survey(samples, rule)
    conditions: dict[str, Condition] = {_INTACT: ()}
    if len(found.values):
        conditions[_WITHOUT] = [MassiveEdit(limits_throughout(samples, found, rule)[0])._bind(backend)]

    def work(batch: SampleBatch) -> Tally:
        tally = Tally()
        for name, condition in conditions.items():
            for measure, values in _measured(batch, condition, found, threshold).items():
                tally.rows[name, measure] = values
        return tally

    # The conditions run one by one and whole, so no shortcut that depends on them is asked for.
    rows = samples.total(work, "Attention sinks").rows
    columns = {measure: rows[_INTACT, measure] for measure in ("attention", "sinks")}
    if rows[_INTACT, "to_learnt"].max() > _ROUNDING:
        columns["to_learnt"] = rows[_INTACT, "to_learnt"]
    if _WITHOUT in conditions:
        columns["to_massive"] = rows[_INTACT, "to_massive"]
        columns |= {f"{measure}_without": rows[_WITHOUT, measure] for measure in ("attention", "sinks")}
    table = pd.MultiIndex.from_product(map(range, columns["sinks"].shape[1:]), names=["layer", "head"]).to_frame(False)
    rates = _rates_table(*({name: rows[name, own] for name in conditions} for own in ("sinks", "attention")))
    return AttentionSinks(
        table=table.assign(**{name: values.mean(0).flatten().numpy() for name, values in columns.items()}),
        rate=float(rates["rate"][0]),
        rate_without=float(rates["rate"][1]) if _WITHOUT in conditions else None,
        rates=rates,
        even=float(rows[_INTACT, "even"].mean()),
        provenance=provenance(**samples.facts(), threshold=threshold, size=size, ratio=ratio, max_tokens=max_tokens),
        notes=samples.notes,
    )


def _openings(backend: Backend, data: Any, sample: int | None, max_tokens: int, seed: int) -> Samples:
    """The start of each text, with the token that closes an encoder's input. Images and clips stay whole."""
    samples = Samples(backend, data, sample=sample, max_tokens=max(backend.context, 4), seed=seed, scored=False)
    if not samples.pieces:
        return samples
    for row, piece in enumerate(samples.pieces):
        if len(piece.ids) > max_tokens:
            ids = piece.ids[:max_tokens].copy()
            if backend.head != "causal" and int(piece.ids[-1]) in samples.special:
                ids[-1] = piece.ids[-1]
            samples.pieces[row] = replace(piece, ids=ids)
    kept = [row for row in range(len(samples)) if samples.length(row) >= _SHORTEST]
    if not kept:
        raise InputError(
            f"No text has {_SHORTEST} tokens. In shorter ones even attention looks like a sink, so give paragraphs."
        )
    if len(kept) < len(samples):
        samples.notes.append(warn(f"{len(samples) - len(kept)} texts of fewer than {_SHORTEST} tokens were left out."))
    return samples.take(kept)


def _measured(batch: SampleBatch, condition: Condition, found: Survey, threshold: float) -> dict[str, Tensor]:
    """`head_measures` in every layer, each as [batch, layer, head]."""
    points, layers = batch.backend.points(["pattern"]), []

    def note(pattern: Tensor) -> None:
        real = torch.ones(len(pattern), pattern.shape[2], dtype=torch.bool) if batch.real is None else batch.real
        massive = found.tokens(batch, real.shape[1])
        layers.append(head_measures(widened(pattern), real.to(pattern.device), massive.to(pattern.device), threshold))

    read(batch.backend, batch.inputs, dict.fromkeys(points, note), edits=condition)
    return {name: torch.stack([own[name].cpu() for own in layers], dim=1) for name in layers[0]}


def head_measures(
    pattern: Float[Tensor, "batch head query key"],
    real: Bool[Tensor, "batch query"],
    massive: Bool[Tensor, "batch key"],
    threshold: float,
) -> dict[str, Float[Tensor, "batch head"]]:
    """Each head's mean attention to the first token, to a learnt sink and to the massive tokens, and if it `sinks`.

    Under a sliding window, only the queries that can see the first token count for it. In a narrow one even attention
    would pass the threshold, so a sink there must also have twice the odds that even attention gives it.
    """

    def mean(values: Tensor, queries: Tensor) -> Tensor:
        return (values * queries[:, None]).sum(-1) / queries.sum(-1, keepdim=True).clamp(min=1)

    visible = pattern.amax(1) > 0
    seen = visible.sum(-1)[:, None]
    # Every query up to the last that attends to it, since a tiny share can round to zero.
    sees_first = real & ((real & visible[..., 0]).flip(1).cumsum(1).flip(1) > 0)
    first, even = mean(pattern[..., 0], sees_first), mean(1 / seen.clamp(min=1), sees_first)
    learnt, even_learnt = mean(1 - pattern.sum(-1), real), mean(1 / (seen + 1), real)
    has_window = (sees_first != real).any(-1, keepdim=True)

    def stands_out(share: Tensor, even: Tensor) -> Tensor:
        return share > (has_window * 2 * even / (1 + even)).clamp(min=threshold)

    return {
        "attention": first,
        "even": even.expand_as(first),
        "to_learnt": learnt,
        "to_massive": mean(torch.einsum("bhqk,bk->bhq", pattern, massive.to(pattern)), real),
        "sinks": (stands_out(first, even) | stands_out(learnt, even_learnt)).double(),
    }


def _rates_table(sinks: dict[str, Tensor], attention: dict[Any, Tensor]) -> pd.DataFrame:
    by_text = {name: own.mean((1, 2)) for name, own in sinks.items()}
    rows = []
    for name, rates in by_text.items():
        row: dict[str, Any] = {"condition": name, **ratio_columns("rate", rates)}
        if len(by_text) > 1:
            row |= ratio_columns("change", rates - by_text[_INTACT])
        rows.append(row | {"attention": float(attention[name].mean())})
    table = pd.DataFrame(rows)
    return table.assign(rate_low=table["rate_low"].clip(lower=0), rate_high=table["rate_high"].clip(upper=1))
