"""Outliers and the vertical bars in attention: the tokens that every other token attends to."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Condition, Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import p_value
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.models.forward import pick, read
from mechfourier.models.precision import widened
from mechfourier.models.record import evaluating
from mechfourier.outliers.causes.correlation import SPECIAL_TOKENS, listed_correlations, pearson, spooling
from mechfourier.outliers.dimensions.trials import Removals
from mechfourier.outliers.dimensions.zeroing import checked_dims, control_dims, removal_points
from mechfourier.outliers.findings import RANDOM_RANGE, dims_verdict, p_columns, removal_verdicts, strongest
from mechfourier.outliers.states import Tokens, check_enough_tokens, counted_tokens, read_tokens, sampled
from mechfourier.plots import charts, dimensions
from mechfourier.plots.evidence import beside_draws

Pattern = Float[Tensor, "head query key"]
_FEWEST_POSITIONS = 4
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionMaps(Result):
    """One layer's heads, "intact", "without" the dimensions, and without as many "random" ones (a mean over draws).

    `strongest_bar` is the most attention that one token receives on average, and `on_special` what special tokens do.

    Attributes:
        patterns: The attention in each of those conditions. The random one is the first draw.
        tokens: The example's tokens.
        draws: Both measures, averaged over heads, without the dimensions ("real") and under every draw of each control.
        p_values: How often each control weakens the strongest bars as much.
    """

    title = "Attention with and without the dimensions"
    glossary: ClassVar = {
        "condition": ("label", "The model intact, without the chosen dimensions, or without as many random ones."),
        "strongest_bar": ("share", "The most attention that one token receives, on average."),
        "on_special": ("share", "The attention that special tokens receive."),
    }

    patterns: Float[Tensor, "condition head query key"]
    tokens: list[str]
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    p_values: dict[str, float] = field(default_factory=dict)

    def summary(self) -> str:
        bars = self.overview().set_index("condition")["strongest_bar"]
        sentences = [
            f"In layer {self.provenance['layer']} of this one example, a head's most attended token gets "
            f"{bars['intact']:.0%} of the attention, and {bars['without']:.0%} without {self.provenance['dims']}."
        ]
        if "random" in bars:
            sentences.append(f"Without random dimensions it gets {bars['random']:.0%}.")
        tested = pd.DataFrame([p_columns(self.p_values)])
        return " ".join(sentences + removal_verdicts(["the bars' fall"], tested, self.draws))

    def overview(self) -> pd.DataFrame:
        """The mean over heads."""
        return self.table.drop(columns="head").groupby("condition", sort=False, as_index=False).mean()

    def figure(self) -> Figure:
        title = f"Layer {self.provenance['layer']} with and without dimensions {self.provenance['dims']}"
        return charts.attention_maps(self.patterns[:2].numpy(), self.tokens, ["intact", "without"], title=title)

    def figures(self) -> list[Figure]:
        if self.draws.empty:
            return [self.figure()]
        real, draws = self.overview().head(2), self.draws.assign(condition="without")
        label, title = "attention to a head's most attended token", "The strongest bars, beside their controls"
        bars = beside_draws(real, draws, "condition", "strongest_bar", label=label, title=title, percent=True)
        return [self.figure(), bars]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionCorrelation(Result):
    """`pearson` correlation of a dimension's magnitude after a block with the attention that a token receives in it.

    Rows are by `layer`, `head`, `dim`, and with or without `special_tokens`. Those marked `control` are random. A
    correlation is empty where the dimension or the attention is constant.

    Attributes:
        by_layer: The same for the attention averaged over a layer's heads.
    """

    title = "Correlation with attention received"
    glossary: ClassVar = {
        **SPECIAL_TOKENS,
        **RANDOM_RANGE,
        "pearson": ("change", "The correlation of the dimension's magnitude with the attention that a token receives."),
    }

    by_layer: pd.DataFrame

    def summary(self) -> str:
        best = self.overview()
        return (
            f"Strongest r, over all heads and with special tokens: {listed_correlations(best)} "
            f"{dims_verdict(best, self.by_layer)}"
        )

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its correlation is strongest, beside the random ones in theirs."""
        return strongest(self.by_layer.query("special_tokens"), "pearson")

    def figure(self) -> Figure:
        table = self.table.assign(
            panel=np.where(self.table["control"], "random", self.table["dim"].astype(str)),
            tokens=np.where(self.table["special_tokens"], "with special ones", "without special ones"),
        )
        table = table.groupby(["tokens", "panel", "layer", "head"], sort=False, as_index=False)["pearson"].mean()
        return charts.heatmaps(
            table, "head", "layer", "pearson", facet="panel", slider="tokens", columns=3, signed=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        panels = np.where(self.by_layer["special_tokens"], "With special tokens", "Without special tokens")
        title = "Correlation with the attention received from all heads"
        lines = dimensions.lines_over_draws(self.by_layer.assign(panel=panels), "pearson", facet="panel", title=title)
        return [self.figure(), lines]


def attention_maps(
    model: Any, example: Any, dims: Indices, *, layer: int | None = None, controls: int = DRAWS, seed: int = 0
) -> AttentionMaps:
    """Every head of one layer on one text, image or clip, with and without the dimensions.

    Args:
        model: A TransformerLens model with unfolded weights.
        example: One text, image or clip. It must fit in one piece, and have at least 4 tokens.
        dims: The dimensions to remove from every layer, as `zero_dims` does.
        layer: The layer whose heads are shown. By default, the one five sixths of the way up.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length.
        seed: Fixes the controls.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    dims = checked_dims(backend, dims)
    if layer is None:
        layer = max(0, round(backend.n_layers * 5 / 6) - 1)
    check_count("layer", layer, 0)
    (point,) = backend.points(["pattern"], layer)
    trial = Removals(backend, dims, removal_points(backend), draws).trial(dims)
    samples = Samples(backend, example if hasattr(example, "take") else [example], seed=seed, scored=False)
    if len(samples) != 1:
        raise InputError(f"This shows one short example, but the data makes {len(samples)} pieces.")
    batch = samples.batch([0])

    def pattern_under(condition: Condition) -> Pattern:
        seen: list[Tensor] = []
        read(backend, batch.inputs, {point: seen.append}, edits=condition)  # A pattern has no row for each token.
        return seen[0][0].float().cpu()

    with evaluating(backend):
        tokens = read_tokens(batch, [Point("embed")])
        if len(tokens) < _FEWEST_POSITIONS:
            raise InputError(f"The example is too short to show a bar: it needs at least {_FEWEST_POSITIONS} tokens.")
        patterns = [
            pattern_under(condition) for condition in ((), trial.condition, *trial.controls.get("dims", ())[:1])
        ]
        drawn = {
            kind: [_bars(pattern_under(condition), tokens) for condition in conditions]
            for kind, conditions in trial.controls.items()
        }
    by_head = {"intact": _bars(patterns[0], tokens), "without": _bars(patterns[1], tokens)}
    if "dims" in drawn:
        by_head["random"] = pd.concat(drawn["dims"]).groupby("head").mean()
    draws_table, p_values = _ranked_bars(by_head["without"], drawn)
    names = [""] * len(tokens)
    if backend.modality == "text":
        names = [backend.tokenizer.decode([token]) for token in tokens.ids.tolist()]
    return AttentionMaps(
        table=pd.concat(by_head, names=["condition"]).reset_index(),
        patterns=torch.stack(patterns),
        tokens=names,
        draws=draws_table,
        p_values=p_values,
        provenance=provenance(**samples.facts(), dims=dims, layer=point.layer, controls=controls),
    )


def _bars(pattern: Pattern, tokens: Tokens) -> pd.DataFrame:
    """Each head's `strongest_bar` and `on_special`."""
    by_key = pattern.mean(1)[:, tokens.positions].double()
    columns = {"strongest_bar": by_key.amax(1).numpy(), "on_special": by_key[:, ~tokens.ordinary].sum(1).numpy()}
    return pd.DataFrame(columns).rename_axis("head")


def _ranked_bars(real: pd.DataFrame, drawn: dict[str, list[pd.DataFrame]]) -> tuple[pd.DataFrame, dict[str, float]]:
    """The table of draws, and each control's p-value for a fall of the strongest bars."""
    if not drawn:
        return pd.DataFrame(), {}
    rows = []
    for kind, own in ({"real": [real]} | drawn).items():
        rows += [{"control": kind, "draw": number, **bars.mean()} for number, bars in enumerate(own)]
    table = pd.DataFrame(rows)
    falls = {kind: (-own).tolist() for kind, own in table.groupby("control")["strongest_bar"]}
    return table, {kind: p_value(falls["real"][0], falls[kind], _ROUNDING) for kind in drawn}


def received(
    pattern: Float[Tensor, "batch head pos pos"], real: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos head"]:
    """The mean attention that each token gets from the real tokens that can see it.

    How far a query sees, back and ahead, is read from the pattern itself, so that any causal mask or window counts.
    """
    real = real.to(pattern.device)
    seen = (pattern.amax(1) > 0).logical_and_(real[:, :, None]).any(0)
    places = torch.arange(len(seen), device=seen.device)
    first, from_end = seen.max(1).indices, seen.flip(1).max(1).indices
    back, ahead = (int(reach[seen.any(1)].max()) for reach in (places - first, places.flip(0) - from_end))
    in_reach = torch.ones_like(seen).tril_(ahead).triu_(-back)
    watchers = (real[:, :, None] & in_reach).sum(1)
    pattern = widened(pattern)
    total = einsum(pattern, real.to(pattern), "batch head query key, batch query -> batch key head")
    return (total / watchers.clamp(min=1)[..., None]).cpu()


def attention_correlation(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    controls: int = DRAWS,
    skip_massive: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> AttentionCorrelation:
    """Correlate a dimension's magnitude in each token with the attention that the token receives, by layer and head.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        controls: How many random dimensions are measured beside them.
        skip_massive: Leave out each token that holds a massive value in any layer.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample and the random dimensions.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    dims = checked_dims(backend, dims)
    samples = sampled(backend, data, sample, max_tokens, seed, scored=False, skip_massive=skip_massive)
    columns, all_heads = dims + control_dims(backend, dims, draws), backend.n_heads
    with spooling(backend) as spool:

        def work(batch: SampleBatch) -> Tally:
            tokens = _states_and_attention(batch)
            spool.append("ordinary", tokens.ordinary[:, None])
            for layer in backend.layers():
                by_head = tokens.states[Point("pattern", layer)]
                spool.append(("attention", layer), torch.cat([by_head, by_head.mean(1, keepdim=True)], dim=1))
                spool.append(("sizes", layer), tokens.states[Point("resid", layer)][:, columns].abs())
            return Tally({"ordinary": tokens.ordinary.sum()})

        check_enough_tokens(
            samples, float(samples.total(work, "Attention correlation").sums["ordinary"]), "a correlation"
        )
        ordinary = spool.recall("ordinary", 1)[:, 0] > 0
        r = np.empty((2, backend.n_layers, all_heads + 1, len(columns)))
        for layer in backend.layers():
            attention = spool.recall(("attention", layer), all_heads + 1)
            sizes = spool.recall(("sizes", layer), len(columns))
            for special, kept in enumerate((ordinary, np.ones_like(ordinary))):
                r[special, layer] = [pearson(sizes[kept], head) for head in attention[kept].T]
    levels = {"special_tokens": [False, True], "layer": backend.layers(), "head": range(all_heads + 1), "dim": columns}
    table = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
    table = table.assign(control=~table["dim"].isin(dims), pearson=r.flatten())
    is_mean = table["head"] == all_heads
    return AttentionCorrelation(
        table=table[~is_mean].reset_index(drop=True),
        by_layer=table[is_mean].drop(columns="head").reset_index(drop=True),
        provenance=provenance(**samples.facts(), dims=dims, controls=controls, max_tokens=max_tokens),
    )


def _states_and_attention(batch: SampleBatch) -> Tokens:
    """Each token's hidden states and, at the site "pattern", the attention that it receives from each head.

    A pattern grows with the square of the length, so each is reduced while the pass runs.
    """
    backend, states = batch.backend, dict[Point, Tensor]()
    layouts = []

    def see(point: Point, x: Tensor) -> None:
        layouts.append(batch.inputs.layout_for(x[:, 0] if point.site == "pattern" else x))
        real = layouts[-1].select("all")
        if point.site == "pattern":
            x = received(x, real)
        states[point] = widened(pick(x, real))

    read(backend, batch.inputs, {point: partial(see, point) for point in backend.points(["pattern", "resid"])})
    return counted_tokens(batch, layouts[0], states)
