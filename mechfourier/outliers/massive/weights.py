"""Super weights: the single entries that write a massive activation, and that the model cannot lose."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Condition, Point
from mechfourier.core.errors import check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import LEVEL
from mechfourier.engine.massive import RATIO, SIZE, MassiveRule, check_at_least
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.evaluation.evidence import Trial, weigh
from mechfourier.evaluation.verdicts import verdict
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.forward import read
from mechfourier.outliers.massive.removal import FLOOR, Entry, effect_of, with_controls, without_weights
from mechfourier.outliers.massive.survey import Survey, survey, unmasked
from mechfourier.plots.evidence import beside_draws

_MOST_CANDIDATES = 100
_LEAST_WRITTEN = 0.1  # An MLP that adds less of a massive value than this is not its writer.
_TOGETHER = "all together"
_COLUMNS = ["layer", "row", "column", "weight", "supplies", "share"]
_COLUMNS += ["loss", "damage", "damage_low", "damage_high", "p_value"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SuperWeights(Result):
    """One row for each candidate: its `layer`, `row`, `column` and `weight`, and the `damage` of removing it.

    `row` is the dimension that it writes and `column` the neuron that it reads, as in a `torch.nn.Linear`. GPT-2 and
    TransformerLens store the transpose. The table is empty if the model has no massive activation.

    Attributes:
        weights: The `confirmed` ones as (layer, row, column), the most damaging first. It may be empty.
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
            return "Super weights: none, since no MLP writes a massive activation."
        table, facts = self._named(), self.provenance
        together = f"Without all {len(table)} candidates it is {self.together['loss']:.3f}."
        harmful = table[table["effect"] == "harmful"]
        controls = ""
        if len(harmful):
            p_values = dict(zip(harmful["entry"], harmful["p_value"], strict=True))
            controls = " " + verdict(p_values, beats="random entries and the largest other entries")
        shown = table[table["confirmed"]] if self.weights else table.nlargest(1, "supplies")
        listed = "; ".join(map(_described, shown.itertuples()))
        if self.weights:
            opening = f"Super weights in {self.module}:"
        elif len(harmful):
            opening = f"Super weights: none confirmed. In {self.module},"
        elif (table["effect"] == "undecided").any():
            opening = f"Super weights: none confirmed, but so little data cannot tell. In {self.module},"
        else:
            opening = f"Super weights: none. In {self.module},"
        return f"{opening} {listed} (intact, {facts['intact_loss']:.3f}). {together}{controls}"

    def overview(self) -> pd.DataFrame:
        """The table without `effect`, which the intervals show."""
        return self.table.drop(columns="effect")

    def figure(self) -> Figure:
        title = f"Removing one weight of {self.module}" if self.module else "No candidate for a super weight"
        return beside_draws(self._named(), self.draws, "entry", "damage", label="rise in loss", title=title)

    def figures(self) -> list[Figure]:
        return [] if self.table.empty else [self.figure()]

    def _named(self) -> pd.DataFrame:
        return self.table.assign(entry=[_name(Entry(row.row, row.column)) for row in self.table.itertuples()])


def _described(row: Any) -> str:
    supplied = f"{row.supplies:,.0f}" if math.isnan(row.share) else f"{row.share:.0%} of a massive value"
    return f"{row.entry} supplies {supplied}, and the loss without it is {row.loss:.3f}"


def super_weights(
    model: Any,
    data: Any,
    *,
    candidates: int = 6,
    size: float = SIZE,
    ratio: float = RATIO,
    floor: float = FLOOR,
    controls: int = DRAWS,
    sample: int | None = 32,
    max_tokens: int = 64,
    seed: int = 0,
) -> SuperWeights:
    """Find the weights that write the first massive activation, and remove each. No weight is ever changed.

    The candidates are the entries of that MLP's output matrix whose weight times input is largest in the massive
    tokens. One is confirmed if removing it raises the loss by more than `floor`, and by more than removing random
    entries or the largest other entries does.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio.
        candidates: How many entries to try.
        size: The least magnitude of a massive value, as in `massive_activations`.
        ratio: The least ratio of a massive value to the median, as in `massive_activations`.
        floor: The least rise in loss that counts as harm.
        controls: How many entries each of the two controls gets. They are drawn only if a candidate does harm.
        sample: Use this many pieces of the data, drawn at random. None uses all.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the masks and the controls.
    """
    backend, rule, draws = backend_of(model), MassiveRule(size, ratio), Draws(controls, seed)
    check_count("candidates", candidates, 1, _MOST_CANDIDATES)
    check_at_least("floor", floor, 0)
    backend.require_unfolded("Finding super weights")
    backend.require_site("neuron")
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed)
    facts = samples.facts() | {"size": size, "ratio": ratio, "floor": floor, "controls": controls}
    facts["max_tokens"] = max_tokens
    empty = pd.DataFrame(columns=_COLUMNS, dtype=float).assign(effect="", confirmed=False)
    none = SuperWeights(table=empty, weights=[], provenance=provenance(**facts), notes=list(samples.notes))
    layer, inputs = _first_writer(samples, survey(samples, rule))
    if not inputs:
        return none

    matrix = backend.projection(Point("neuron", layer))
    shares = _largest_suppliers(matrix, inputs, candidates)
    trials = {_name(entry): Trial(without_weights(backend, layer, [entry])) for entry in shares}
    trials[_TOGETHER] = Trial(without_weights(backend, layer, list(shares)))
    evidence = weigh(samples, trials, "Removing weights")
    harmful = [_name(entry) for entry in shares if effect_of(evidence.row(_name(entry)), floor) == "harmful"]
    if harmful:
        evidence = with_controls(evidence, harmful, _controls(backend, layer, list(shares), draws), "Other weights")

    rows = []
    for entry, (supplied, share) in shares.items():
        row = {"layer": layer, **entry._asdict(), "weight": float(matrix[entry.column, entry.row])}
        row |= {"supplies": abs(supplied), "share": share}
        rows.append(row | evidence.row(_name(entry)) | {"p_value": evidence.p_value(_name(entry))})
    table = pd.DataFrame(rows)[_COLUMNS].assign(effect=[effect_of(row, floor) for row in rows])
    table["confirmed"] = (table["effect"] == "harmful") & (table["p_value"] <= LEVEL)
    table = table.sort_values("damage", ascending=False, ignore_index=True)
    confirmed = table.loc[table["confirmed"], ["layer", "row", "column"]]
    return replace(
        none,
        table=table,
        weights=list(confirmed.itertuples(index=False, name=None)),
        module=backend.projection_name(layer),
        together=evidence.row(_TOGETHER),
        draws=evidence.draws_table(lambda name: {"entry": name}),
        provenance=provenance(**facts, intact_loss=evidence.intact.mean_loss),
        notes=none.notes + evidence.notes(),
    )


def _name(entry: Entry) -> str:
    return f"[{entry.row}, {entry.column}]"


def _first_writer(samples: Samples, found: Survey) -> tuple[int, dict[int, Float[Tensor, " neuron"]]]:
    """The first MLP that writes a massive value, and for each such dimension its mean neurons in those tokens.

    A dimension's writer is the MLP that adds the most to it, up to the layer where it is first massive.
    """
    sources = found.sources()
    common = sources[2 * sources["pieces"] >= sources["pieces"].max()]  # One odd token must not choose the layer.
    firsts = found.first_values().merge(common.drop_duplicates("dim")[["layer", "dim"]])
    if firsts.empty:
        return 0, {}
    means, writers = _means_at(samples, firsts), {}
    for dim, own in firsts.groupby("dim"):
        written = torch.stack([means[Point("mlp", layer), dim][dim] for layer in range(own["layer"].max() + 1)])
        if written.max() > _LEAST_WRITTEN * own["value"].abs().mean():
            writers[int(dim)] = int(written.argmax())
    layer = min(writers.values(), default=0)
    return layer, {dim: means[Point("neuron", layer), dim] for dim in writers if writers[dim] == layer}


def _means_at(samples: Samples, values: pd.DataFrame) -> dict[tuple[Point, int], Tensor]:
    """For each dimension, the MLPs' neurons and outputs in the tokens that hold these values.

    Each token counts with its value's sign, so that what feeds the value is positive.
    """
    points = samples.backend.points(["neuron", "mlp"], range(values["layer"].max() + 1))

    def work(batch: SampleBatch) -> Tally:
        tally, groups = Tally(), values[values["row"].isin(batch.rows)].groupby("dim")

        def note(point: Point, x: Tensor) -> None:
            for dim, own in groups:
                chosen = x[[batch.rows.index(row) for row in own["row"]], own["position"].tolist()]
                tally.sums[point, dim] = torch.tensor(own["value"].to_numpy()).sign() @ chosen.cpu().double()

        read(batch.backend, batch.inputs, {point: lambda x, point=point: note(point, x) for point in points})
        return tally

    counts = values["dim"].value_counts()
    sums = unmasked(samples).total(work, "Tracing massive values").sums
    return {(point, dim): total / counts[dim] for (point, dim), total in sums.items()}


def _largest_suppliers(
    matrix: Float[Tensor, "neuron d_model"], inputs: dict[int, Float[Tensor, " neuron"]], count: int
) -> dict[Entry, tuple[float, float]]:
    """The entries whose weight times input is largest: that product, and its share of a massive value or NaN."""
    found = []
    for neurons in inputs.values():
        amounts = neurons.float()[:, None] * matrix.cpu().float()
        for place in amounts.abs().flatten().topk(min(count, amounts.numel())).indices.tolist():
            column, row = divmod(place, amounts.shape[1])
            amount = amounts[column, row]
            share = float(amount / amounts[:, row].sum()) if row in inputs else math.nan
            found.append((Entry(row, column), float(amount), share))
    largest: dict[Entry, tuple[float, float]] = {}
    for entry, supplied, share in sorted(found, key=lambda each: -abs(each[1])):
        if len(largest) < count:
            largest.setdefault(entry, (supplied, share))
    return largest


def _controls(backend: Backend, layer: int, candidates: list[Entry], draws: Draws) -> dict[str, list[Condition]]:
    """Single entries of the same matrix: random ones, and the largest that are not candidates."""
    sizes = backend.projection(Point("neuron", layer)).abs().flatten()
    enough = min(draws.count + len(candidates), len(sizes))

    def others(places: list[int]) -> list[Condition]:
        entries = [Entry(place % backend.d_model, place // backend.d_model) for place in places]
        return [without_weights(backend, layer, [entry]) for entry in entries if entry not in candidates][: draws.count]

    at_random = random.Random(draws.seed_for("weights", layer)).sample(range(len(sizes)), enough)
    return {"random entries": others(at_random), "largest entries": others(sizes.topk(enough).indices.tolist())}
