"""Taking massive values and single weights away, and judging what that did."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.edit import Condition, Edit, Point, Rewiring, check_below
from mechfourier.engine.massive import MassiveRule
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import score
from mechfourier.evaluation.evidence import Evidence
from mechfourier.interventions.intervention import Intervention, abridged
from mechfourier.interventions.patching import patched
from mechfourier.models.backends import Backend
from mechfourier.models.backends.torch_internals import around_call
from mechfourier.models.precision import widened
from mechfourier.models.record import record_of
from mechfourier.outliers.massive.survey import Survey, survey

FLOOR = 0.1
"""The least rise in loss that counts as harm."""
_MOST_ROUNDS = 5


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


def limits_throughout(samples: Samples, found: Survey, rule: MassiveRule) -> tuple[pd.DataFrame, bool]:
    """Where to zero so that no layer has a massive value, and whether a run showed that none then does.

    A later layer may write again what was taken away, even in another dimension. That joins the next round.
    """
    limits = found.limits()
    for _ in range(_MOST_ROUNDS):
        with patched(samples.backend.model, MassiveEdit(limits)):
            left = survey(samples, rule)
        if left.values.empty:
            return limits, True
        limits = pd.concat([limits, left.limits()]).groupby(["layer", "dim"], as_index=False).min()
    return limits, False


class Entry(NamedTuple):
    """A weight of an MLP's output matrix. It carries the neuron `column` into the residual's dimension `row`."""

    row: int
    column: int


def without_weights(backend: Backend, layer: int, entries: Sequence[Entry]) -> Condition:
    """The model as if these weights were zero. None is changed.

    Their neurons are kept out of the model's own product, and what those write through other weights is added to it.
    To subtract a massive product afterwards would leave its rounding error behind.
    """
    neurons, output = Point("neuron", layer), Point("mlp_proj", layer)
    rows, columns = torch.tensor(entries).T
    columns, places = columns.unique(return_inverse=True)
    others = widened(backend.projection(neurons)[columns]).index_put((places, rows), torch.tensor(0.0))
    record, held_back = record_of(backend.model), list[Tensor]()

    def hold_back(call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        x = call(*args, **kwargs)
        if rewiring not in record.changes:
            return x
        held_back[:] = [widened(x[..., columns.to(x.device)])]
        return x.index_fill(-1, columns.to(x.device), 0)

    def add_others(call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        x = args[0]
        return call((x + held_back.pop() @ others.to(x.device)).to(x.dtype) if held_back else x, **kwargs)

    @contextmanager
    def applied() -> Iterator[None]:
        with around_call(backend.tap(neurons), hold_back), around_call(backend.tap(output), add_others):
            yield

    rewiring = Rewiring(applied, f"without the weights {[tuple(entry) for entry in entries]} of layer {layer}", layer)
    return [rewiring]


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
