"""Attention sinks: heads that attend to the first token, whatever it is."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Condition, Point
from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.engine.massive import RATIO, SIZE, MassiveRule, check_at_least
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.forward import read
from mechfourier.models.precision import widened
from mechfourier.outliers.massive.removal import MassiveEdit
from mechfourier.outliers.massive.survey import survey
from mechfourier.plots import charts

_SHORTEST = 16
"""In a shorter text, even attention gives the first token nearly as much as a sink does."""
_INTACT, _WITHOUT = "intact", "massive values zeroed"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionSinks(Result):
    """For each `layer` and `head`: its mean `attention` to the first token, and the share of texts in which it `sinks`.

    If the model has massive activations, `to_massive` is the head's attention to the tokens that hold them, and
    `attention_without` and `sinks_without` are measured with them zeroed where they first appear.

    Attributes:
        rate: The share of heads that sink, taken for each text and averaged.
        rate_without: The same with the massive values zeroed. None if there are none.
        rates: Both rates with their intervals, and the paired `change`.
        even: What a head that attends evenly would give the first token.
    """

    title = "Attention sinks"
    glossary: ClassVar = {
        "rate": ("share", "The share of heads whose mean attention to the first token is above the threshold."),
        "change": ("share", "Its change from the intact model, on the same data."),
        "attention": ("share", "The mean attention to the first token, over all heads."),
    }

    rate: float
    rate_without: float | None
    rates: pd.DataFrame
    even: float

    def summary(self) -> str:
        threshold = f"more than {self.provenance['threshold']:.0%} of their attention"
        baseline = f"even attention would give it {self.even:.1%}"
        found = f"{self.rate:.1%} of heads give the first token {threshold} ({baseline})."
        if self.rate == 0:
            found = f"Attention sinks: none. No heads give the first token {threshold} ({baseline})."
        if self.rate_without is None:
            return found
        change = self.rates.iloc[1]
        is_clear = change["change_high"] < 0 or change["change_low"] > 0
        without = f"With the massive values zeroed, {self.rate_without:.1%} do"
        if not is_clear:
            without += ", which is no clear change"
        return f"{found} {without}. The massive tokens get {self.table['to_massive'].mean():.1%} of all attention."

    def overview(self) -> pd.DataFrame:
        """The rates."""
        return self.rates

    def figure(self) -> Figure:
        panels = {"attention": _INTACT}
        if self.rate_without is not None:
            panels["attention_without"] = _WITHOUT
        return charts.heatmaps(
            charts.series(self.table, panels, "share"),
            "layer",
            "head",
            "share",
            facet="series",
            labels={"share": "attention to the first token"},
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
        threshold: A head sinks in a text if its mean attention to the first token is above this.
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
        conditions[_WITHOUT] = [MassiveEdit(found.sources())._bind(backend)]

    def work(batch: SampleBatch) -> Tally:
        tally = Tally()
        for name, condition in conditions.items():
            received, even = _received(batch, condition)
            tally.rows[name] = received[..., 0]
            if name == _INTACT:
                massive = found.tokens(batch, received.shape[-1])
                tally.rows["to_massive"] = (received * massive[:, None, None]).sum(-1)
                tally.rows["even"] = even
        return tally

    # The conditions run one by one and whole, so no shortcut that depends on them is asked for.
    rows = samples.total(work, "Attention sinks").rows
    sinks = {name: (rows[name] > threshold).double() for name in conditions}
    columns = {"attention": rows[_INTACT], "sinks": sinks[_INTACT]}
    if _WITHOUT in conditions:
        columns["to_massive"] = rows["to_massive"]
        columns |= {"attention_without": rows[_WITHOUT], "sinks_without": sinks[_WITHOUT]}
    table = pd.MultiIndex.from_product(map(range, rows[_INTACT].shape[1:]), names=["layer", "head"]).to_frame(False)
    rates = _rates_table(sinks, rows)
    return AttentionSinks(
        table=table.assign(**{name: values.mean(0).flatten().numpy() for name, values in columns.items()}),
        rate=float(rates["rate"][0]),
        rate_without=float(rates["rate"][1]) if _WITHOUT in conditions else None,
        rates=rates,
        even=float(rows["even"].mean()),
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


def _received(batch: SampleBatch, condition: Condition) -> tuple[Float[Tensor, "batch layer head key"], Tensor]:
    """The attention that each position gets, as a mean over the real queries, and each row's `_even_share`."""
    points, means, even = batch.backend.points(["pattern"]), {}, []

    def note(point: Point, pattern: Tensor) -> None:
        pattern = widened(pattern)
        queries = torch.ones(len(pattern), pattern.shape[2]) if batch.real is None else batch.real.float()
        weights = (queries / queries.sum(1, keepdim=True)).to(pattern)
        means[point] = torch.einsum("bq,bhqk->bhk", weights, pattern).cpu()
        even.append((weights * _even_share(pattern)).sum(1).cpu())

    read(batch.backend, batch.inputs, {point: partial(note, point) for point in points}, edits=condition)
    return torch.stack([means[point] for point in points], dim=1), torch.stack(even).mean(0)


def _even_share(pattern: Float[Tensor, "batch head query key"]) -> Float[Tensor, "batch query"]:
    """What the first token would get from each query that spread its attention evenly over all that it can see."""
    visible = pattern.amax(1) > 0
    return visible[..., 0] / visible.sum(-1).clamp(min=1)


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
