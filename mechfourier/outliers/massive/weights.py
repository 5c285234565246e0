"""Super weights: the single entries that write a massive activation, and that the model cannot lose."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import check_at_least, check_count
from mechfourier.core.massive import RATIO, SIZE, MassiveRule
from mechfourier.core.result import Result
from mechfourier.core.tables import table_of
from mechfourier.core.verdicts import FOUND, VERDICT_COLUMNS, check_controls, verdict_sentences
from mechfourier.interventions import zero_weights
from mechfourier.outliers.massive.removal import FLOOR, with_effects
from mechfourier.outliers.massive.survey import MAX_TOKENS, Survey, scored_pieces, survey
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import INTACT, Batch, Draws, Intervention, Study, Trial

_MOST_CANDIDATES = 100
_LEAST_WRITTEN = 0.1  # An MLP that adds less of a massive value than this is not its writer.
_TOGETHER = "all together"
_PLACE = ["layer", "row", "column"]
_SCORES = ["loss", "damage", "damage_low", "damage_high", *VERDICT_COLUMNS, "effect"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SuperWeights(Result):
    """One row for each candidate: its `layer`, `row`, `column` and `weight`, and the `damage` of removing it.

    `row` is the dimension that it writes and `column` the neuron that it reads, as in a `torch.nn.Linear`. GPT-2 and
    TransformerLens store the transpose. The table is empty if the model has no massive activation.

    Attributes:
        weights: The `confirmed` ones as (layer, row, column), the most damaging first, for `mf.zero_weights`.
        module: The name of the layer that holds the candidates.
        together: The `loss` and `damage` without all the candidates at once.
        draws: The random entries and the largest other entries that harmful candidates were set against.
    """

    title = "Super weights"
    glossary: ClassVar = {
        "row": ("label", "The dimension of the residual stream that the weight writes."),
        "column": ("label", "The neuron that it reads."),
        "weight": ("number", "Its value."),
        "supplies": ("number", "The magnitude of the weight times its input, in the massive tokens."),
        "share": ("share", "In the row of a massive dimension, that product's part of what the MLP writes to it."),
        "confirmed": ("verdict", "Whether removing it does harm, and more than removing any control does."),
    }

    weights: list[tuple[int, int, int]]
    module: str = ""
    together: dict[str, float] = field(default_factory=dict)
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        if self.table.empty:
            return "The search for super weights finds none, since no MLP writes a massive activation."
        table = self._named()
        harmful = table[table["effect"] == "harmful"]
        if self.weights:
            opening = f"{self.module} has {len(self.weights)} super weight{'s' * (len(self.weights) > 1)}."
        elif len(harmful) or (table["effect"] == "harmless").all():
            opening = f"{self.module} has candidates, but none is a confirmed super weight."
        else:
            opening = f"So little data cannot tell whether {self.module} has a super weight."
        top = table[table["confirmed"]].iloc[0] if self.weights else table.loc[table["supplies"].idxmax()]
        supplied = (
            f"{top.supplies:,.0f}" if math.isnan(top.share) else f"{top.share:.0%} of what it adds to a massive value"
        )
        summary = (
            f"{opening} Entry {top.entry} supplies {supplied}. Without it the loss goes from "
            f"{self.provenance['intact_loss']:.3f} to {top.loss:.3f}, and without all {len(table)} candidates to "
            f"{self.together['loss']:.3f}."
        )
        verdicts = dict(zip(harmful["entry"], harmful["verdict"], strict=True))
        return (
            f"{summary} {verdict_sentences(verdicts, beats='random or large other entries')}" if verdicts else summary
        )

    def overview(self) -> pd.DataFrame:
        """The table without `effect`, which the intervals show."""
        return self.table.drop(columns="effect")

    def figure(self) -> Figure:
        title = f"Removing one weight of {self.module}" if self.module else "No candidate for a super weight"
        return beside_draws(self._named(), self.draws, "entry", "damage", title=title)

    def figures(self) -> list[Figure]:
        return [] if self.table.empty else [self.figure()]

    def _named(self) -> pd.DataFrame:
        return self.table.assign(entry=_names(self.table))


def _names(entries: pd.DataFrame) -> list[str]:
    return [f"[{entry.row}, {entry.column}]" for entry in entries.itertuples()]


def super_weights(
    model: Any,
    data: Any,
    *,
    candidates: int = 6,
    size: float = SIZE,
    ratio: float = RATIO,
    floor: float = FLOOR,
    controls: int | None = None,
    sample: int | None = 32,
    max_tokens: int = MAX_TOKENS,
    seed: int = 0,
) -> SuperWeights:
    """Find the weights that write the first massive activation, and remove each. No weight is ever changed.

    The candidates are the entries of that MLP's output matrix whose weight times input is largest in the massive
    tokens. One is confirmed if removing it raises the loss by more than `floor`, and by more than removing random
    entries or the largest other entries does. Half of the data chooses which to set against those, and half tests them.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio.
        candidates: How many entries to try.
        size: The least magnitude of a massive value, as in `massive_activations`.
        ratio: The least ratio of a massive value to the median, as in `massive_activations`.
        floor: The least rise in loss that counts as harm.
        controls: How many entries each of the two controls gets. By default, as many as the verdicts need.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the masks and the controls.
    """
    study, rule = scored_pieces(model, data, sample, max_tokens, seed), MassiveRule(size, ratio)
    check_count("candidates", candidates, 1, _MOST_CANDIDATES)
    check_at_least("floor", floor, 0)
    check_controls(controls)
    study.parts.require_unfolded("Finding super weights")
    study.parts.require_site("neuron")
    facts = study.provenance(size=size, ratio=ratio, floor=floor, controls=controls)
    layer, inputs = _first_writer(study, survey(study, rule))
    if not inputs:
        empty = pd.DataFrame(columns=[*_PLACE, "weight", "supplies", "share", *_SCORES, "confirmed"], dtype=float)
        return SuperWeights(table=empty, weights=[], provenance=facts, notes=study.notes)

    matrix = study.parts.projection(Point("neuron", layer)).cpu().float()
    table = _largest_suppliers(matrix, inputs, candidates)
    table.insert(0, "layer", layer)
    stored = study.parts.product(Point("neuron", layer)).weight().cpu()  # Without Granite's multiplier.
    table.insert(3, "weight", stored[table["row"].tolist(), table["column"].tolist()].float().numpy())
    entries = dict(zip(_names(table), table[_PLACE].itertuples(index=False, name=None), strict=True))
    others = partial(_other_entries, matrix, list(entries.values()))
    trials = {name: Trial(zero_weights([entry]), others) for name, entry in entries.items()}
    evidence = tested = study.weigh(trials | {_TOGETHER: zero_weights(entries.values())}, controls=0, label="Removing")
    scores = with_effects(evidence.table(), floor).set_index("condition")
    if (harmful := sum(scores["effect"][list(entries)] == "harmful")) and controls != 0:
        tested = study.survey(trials, top=harmful, controls=controls, label="Other weights")[1]
        scores.update(tested.table().set_index("condition")[VERDICT_COLUMNS])
    table = table.join(scores.loc[list(entries), _SCORES].reset_index(drop=True))
    table["confirmed"] = (table["effect"] == "harmful") & (table["verdict"] == FOUND)
    table = table.sort_values("damage", ascending=False, ignore_index=True)
    return SuperWeights(
        table=table,
        weights=list(table.loc[table["confirmed"], _PLACE].itertuples(index=False, name=None)),
        module=study.parts.projection_name(layer),
        together=scores.loc[_TOGETHER, :"accuracy_change_high"].to_dict(),
        draws=tested.draws({"entry": INTACT}),
        provenance=facts | {"intact_loss": evidence.scores[INTACT].mean_loss},
        notes=tested.notes,
    )


def _first_writer(study: Study, found: Survey) -> tuple[int, dict[int, Float[Tensor, " neuron"]]]:
    """The first MLP that writes a massive value, and for each such dimension its mean neurons in those tokens.

    A dimension's writer is the MLP that adds the most to it, up to the layer where it is first massive.
    """
    sources = found.sources()
    common = sources[2 * sources["pieces"] >= sources["pieces"].max()]  # One odd token must not choose the layer.
    firsts = found.first_values().merge(common.drop_duplicates("dim")[["layer", "dim"]])
    if firsts.empty:
        return 0, {}

    def means(batch: Batch) -> dict[Any, Tensor]:
        """Each token counts with its value's sign, so that what feeds the value is positive."""
        tokens = table_of(piece=torch.tensor(batch.rows)[batch.owners], position=batch.positions)
        shares: dict[Any, Tensor] = {}
        for dim, own in firsts.groupby("dim"):
            signs = torch.tensor(tokens.merge(own, "left")["value"].fillna(0).to_numpy()).sign()
            shares |= {(dim, *point): signs.to(x) @ x / len(own) for point, x in batch.items()}
        return shares

    layers, writers = range(firsts["layer"].max() + 1), {}
    mean = study.total(means, sites=["neuron", "mlp"], layers=layers, positions="all", label="Tracing massive values")
    for dim, own in firsts.groupby("dim"):
        written = torch.stack([mean[dim, "mlp", layer][dim] for layer in range(own["layer"].max() + 1)])
        if written.max() > _LEAST_WRITTEN * own["value"].abs().mean():
            writers[int(dim)] = int(written.argmax())
    layer = min(writers.values(), default=0)
    return layer, {dim: mean[dim, "neuron", layer].float() for dim in writers if writers[dim] == layer}


def _largest_suppliers(
    matrix: Float[Tensor, "neuron d_model"], inputs: dict[int, Float[Tensor, " neuron"]], count: int
) -> pd.DataFrame:
    """The entries whose weight times input is largest: what that `supplies`, and its `share` of a massive value."""
    found, massive = [], torch.tensor(list(inputs))
    for neurons in inputs.values():
        amounts = neurons[:, None] * matrix
        column, row = _largest(amounts, count)
        amount, is_massive = amounts[column, row], torch.isin(row, massive)
        share = (amount / amounts.sum(0)[row]).where(is_massive, math.nan)
        found.append(table_of(row=row, column=column, supplies=amount.abs(), share=share))
    largest = pd.concat(found).sort_values("supplies", ascending=False, kind="stable")
    return largest.drop_duplicates(["row", "column"], ignore_index=True).head(count)


def _largest(values: Tensor, count: int) -> tuple[Tensor, ...]:
    return torch.unravel_index(values.abs().flatten().topk(min(count, values.numel())).indices, values.shape)


def _other_entries(matrix: Tensor, candidates: list[tuple[int, int, int]], draws: Draws) -> dict[str, list[Any]]:
    """Single entries of the same matrix, random or the largest besides the candidates. All candidates share them."""
    layer = candidates[0][0]

    def at_random(generator: torch.Generator) -> Intervention:
        column, row = (int(torch.randint(size, [], generator=generator)) for size in matrix.shape)
        return zero_weights([(layer, row, column)])

    def largest() -> list[Intervention]:
        columns, rows = _largest(matrix, draws.count + len(candidates))
        entries = [(layer, int(row), int(column)) for row, column in zip(rows, columns, strict=True)]
        return [zero_weights([entry]) for entry in entries if entry not in candidates]

    return {"random entries": draws.each("entries", at_random), "largest entries": draws.once("largest", largest)}
