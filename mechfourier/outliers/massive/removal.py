"""Taking massive values and single weights away, and judging what that did."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.edit import Condition, Edit, Point, Rewiring, check_below
from mechfourier.engine.scoring import score
from mechfourier.evaluation.evidence import Evidence
from mechfourier.interventions.intervention import Intervention, abridged
from mechfourier.models.backends import Backend
from mechfourier.models.hooks import tapped
from mechfourier.models.precision import widened

FLOOR = 0.1
"""The least rise in loss that counts as harm."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class MassiveEdit(Intervention):
    """In some layers and dimensions of the residual stream, replaces each value whose magnitude is above a limit.

    It goes by size and not by position, so it finds the massive tokens of any text. Its control is a random push.

    Args:
        sources: Has the columns `layer`, `dim`, `limit`, and `replacement` unless that is zero.
    """

    _sources: tuple[tuple[int, int, float, float], ...]

    def __init__(self, sources: pd.DataFrame) -> None:
        sources = sources.assign(replacement=sources.get("replacement", 0.0))
        rows = sources[["layer", "dim", "limit", "replacement"]].itertuples(index=False, name=None)
        self._set(_sources=tuple(rows))
        self._place(("resid",), sources["layer"].tolist(), "all")

    def _describe(self) -> str:
        return f"replace massive values (layer, dim, above, by) {abridged(self._sources)}"

    def _bind(self, backend: Backend) -> Edit:
        check_below("dims", [dim for _, dim, _, _ in self._sources], backend.d_model)
        points = self._checked_points(backend)
        limits = {point: torch.full([backend.d_model], torch.inf) for point in points}
        replacements = {point: torch.zeros(backend.d_model) for point in points}
        for layer, dim, limit, replacement in self._sources:
            limits[Point("resid", layer)][dim], replacements[Point("resid", layer)][dim] = limit, replacement

        def replaced(x: Tensor, point: Point) -> Tensor:
            return torch.where(x.abs() > limits[point].to(x.device), replacements[point].to(x), x)

        return self._edit(backend, replaced)


class Entry(NamedTuple):
    """A weight of an MLP's output matrix. It carries the neuron `column` into the residual's dimension `row`."""

    row: int
    column: int


def without_weights(backend: Backend, layer: int, entries: Sequence[Entry]) -> Condition:
    """The model as if these weights were zero. None is changed: what they add is taken out of the layer's output."""
    neurons, output = Point("neuron", layer), Point("mlp_proj", layer)
    rows, columns = torch.tensor(entries).T
    weights = backend.projection(neurons)[columns, rows]

    @contextmanager
    def applied() -> Iterator[None]:
        inputs: list[Tensor] = []

        def keep(x: Tensor) -> None:
            inputs.append(widened(x[..., columns.to(x.device)]))

        def subtract(x: Tensor) -> Tensor:
            added = inputs.pop().to(x.device) * weights.to(x.device)
            return widened(x).index_add(-1, rows.to(x.device), -added).to(x.dtype)

        with tapped(backend, backend.tap(neurons), keep), tapped(backend, backend.tap(output), subtract):
            yield

    return [Rewiring(applied, f"without the weights {[tuple(entry) for entry in entries]} of layer {layer}", layer)]


def with_controls(
    evidence: Evidence, names: Sequence[Hashable], controls: Mapping[str, Sequence[Condition]], description: str
) -> Evidence:
    """The evidence with one set of draws, which each of these conditions has to beat."""
    drawn = {(kind, number): draw for kind, draws in controls.items() for number, draw in enumerate(draws)}
    if not drawn or not names:
        return evidence
    scores = score(evidence.subset, drawn, description)
    by_kind = {kind: [scores[kind, number] for number in range(len(draws))] for kind, draws in controls.items()}
    return replace(evidence, draws=evidence.draws | dict.fromkeys(names, by_kind))


def effect_of(row: Mapping[str, Any], floor: float) -> str:
    """Whether a paired `damage` is "harmful", "harmless", or "undecided" because its interval is too wide."""
    if row["damage"] > floor and row["damage_low"] > 0:
        return "harmful"
    return "harmless" if row["damage_high"] <= floor else "undecided"
