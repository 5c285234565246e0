"""Attention sinks: heads that attend to the first token, whatever it is, or to a learnt sink that is no token."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError, check_at_least, check_count, warn
from mechfourier.core.massive import RATIO, SIZE, MassiveRule
from mechfourier.core.result import Result
from mechfourier.core.stats import ratio_columns
from mechfourier.core.tables import long_table
from mechfourier.outliers.massive.removal import MassiveEdit, limits_throughout
from mechfourier.outliers.massive.survey import survey
from mechfourier.plots import charts
from mechfourier.study import INTACT, Batch, Study, Tally

_SHORTEST = 16
"""In a shorter text, even attention gives the first token nearly as much as a sink does."""
_ROUNDING = 0.01  # In half precision, a head's attention adds up to one only this nearly.
_WITHOUT = "massive values zeroed"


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
            found = f"The model has no sinks: none of its heads gives {self.target()} {threshold}."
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
        table, title = charts.series(self.table, panels, "share"), f"{self.title} in {self.provenance['model']}"
        labels = {"share": "attention"}
        return charts.heatmaps(table, "layer", "head", "share", facet="series", labels=labels, title=title)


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
    rule = MassiveRule(size, ratio)
    check_at_least("threshold", threshold, 0)
    if not 0 < threshold < 1:
        raise InputError(f"threshold={threshold!r} is a share of a head's attention, so it lies between 0 and 1.")
    check_count("max_tokens", max_tokens, _SHORTEST)
    check_count("max_tokens", max_tokens, 4)
    study, notes = _long_enough(Study(model, data, sample=sample, seed=seed).unscored(opening=max_tokens))
    found, conditions = survey(study, rule), dict[str, Any]({INTACT: []})
    if found.dims():
        conditions[_WITHOUT] = MassiveEdit(limits_throughout(study, found, rule)[0])
    holders = found.values.groupby("piece")["position"].unique()

    def by_query(_point: Point, pattern: Tensor, batch: Batch) -> Float[Tensor, "query head 4"]:
        keys = torch.arange(pattern.shape[-1])
        is_massive = torch.stack([torch.isin(keys, torch.tensor(holders.get(row, []))) for row in batch.rows])
        to_massive = torch.einsum("qhk,qk->qh", pattern, is_massive[batch.owners].to(pattern))
        seen = (pattern.amax(1) > 0).sum(-1, keepdim=True).expand_as(to_massive)
        return torch.stack([pattern[..., 0], 1 - pattern.sum(-1), to_massive, seen], dim=-1)

    def by_head(batch: Batch) -> Tally:
        texts = [head_measures(own, threshold) for own in batch.by_row(batch.stacked())]
        return Tally(rows={name: torch.stack([own[name] for own in texts]) for name in texts[0]})

    totals = study.total(
        by_head,
        sites="pattern",
        positions="all",
        under=conditions,
        reduce=by_query,
        by_query=True,
        label="Attention sinks",
    )
    intact = totals[INTACT].rows
    columns = {name: intact[name] for name in ("attention", "sinks")}
    if intact["to_learnt"].max() > _ROUNDING:
        columns["to_learnt"] = intact["to_learnt"]
    if _WITHOUT in totals:
        columns["to_massive"] = intact["to_massive"]
        columns |= {f"{name}_without": totals[_WITHOUT].rows[name] for name in ("attention", "sinks")}
    axes = {"layer": [point.layer for point in study.parts.points(["pattern"])], "head": range(study.parts.n_heads)}
    rates = _rates_table(totals)
    return AttentionSinks(
        table=long_table(axes, **{name: values.mean(0) for name, values in columns.items()}),
        rate=float(rates["rate"][0]),
        rate_without=float(rates["rate"][1]) if _WITHOUT in totals else None,
        rates=rates,
        even=float(intact["even"].mean()),
        provenance=study.provenance(threshold=threshold, size=size, ratio=ratio),
        notes=study.notes + notes,
    )


def _long_enough(study: Study) -> tuple[Study, list[str]]:
    """The study without its short texts, and a note if it had any."""
    if study.parts.modality != "text":
        return study, []
    kept = [row for row, ids in enumerate(study.token_ids) if len(ids) >= _SHORTEST]
    if not kept:
        raise InputError(
            f"No text has {_SHORTEST} tokens. In shorter ones even attention looks like a sink, so give paragraphs."
        )
    short = len(study) - len(kept)
    return study.take(kept), [warn(f"{short} texts of fewer than {_SHORTEST} tokens were left out.")] if short else []


def head_measures(by_query: Float[Tensor, "query layer head 4"], threshold: float) -> dict[str, Tensor]:
    """For one text: each head's mean attention to the first token, a learnt sink and massive tokens, and if it `sinks`.

    `by_query` holds those three shares, and how many tokens the query can see. Under a sliding window, only the
    queries that can see the first token count for it. In a narrow one even attention would pass the threshold, so a
    sink there must also have twice the odds that even attention gives it.
    """
    first, learnt, massive, seen = by_query.unbind(-1)
    # Every query up to the last that attends to it, since a tiny share can round to zero.
    sees_first = (first.amax(-1, keepdim=True) > 0).flip(0).cumsum(0).flip(0) > 0
    count, has_window = sees_first.sum(0).clamp(min=1), ~sees_first.all(0)
    attention, even = first.sum(0) / count, (sees_first / seen.clamp(min=1)).sum(0) / count

    def stands_out(share: Tensor, even: Tensor) -> Tensor:
        return share > (has_window * 2 * even / (1 + even)).clamp(min=threshold)

    sinks = stands_out(attention, even) | stands_out(learnt.mean(0), (1 / (seen + 1)).mean(0))
    shares = {"attention": attention, "even": even, "to_learnt": learnt.mean(0), "to_massive": massive.mean(0)}
    return shares | {"sinks": sinks.double()}


def _rates_table(totals: dict[str, Tally]) -> pd.DataFrame:
    by_text, rows = {name: own.rows["sinks"].mean((1, 2)) for name, own in totals.items()}, []
    for name, rates in by_text.items():
        change = ratio_columns("change", rates - by_text[INTACT]) if len(by_text) > 1 else {}
        attention = float(totals[name].rows["attention"].mean())
        rows.append({"condition": name, **ratio_columns("rate", rates), **change, "attention": attention})
    table = pd.DataFrame(rows)
    return table.assign(rate_low=table["rate_low"].clip(lower=0), rate_high=table["rate_high"].clip(upper=1))
