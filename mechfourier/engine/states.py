"""Reading any dataset's activations: all of them, or their mean."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from reprlib import repr as brief
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechfourier.core.edit import OUTSIDE_BLOCKS, Owners, Point, Positions
from mechfourier.core.errors import InputError
from mechfourier.core.massive import massive_tokens
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.data.tasks import Task
from mechfourier.engine.batch import Batch, Reading
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import dataset_for
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend

_OWNERS = ("indices", "slots", "in_prompt")


@dataclass(frozen=True, repr=False, eq=False)
class Activations(Mapping[Any, Tensor]):
    """Activations by site and layer: `acts["resid", 9]`, or `acts["embed"]` for a site outside the blocks.

    Each is a CPU tensor `[row, width]` in at least fp32, or `[row, head, d_head]` at the site "head". The rows go
    example by example, and within one in the order of the tokens.

    Attributes:
        index: For each row, its `example`, its `position` among that example's real tokens, and for text its `token`
            and `token_id`. Where a text was split, `piece` says which part the position counts in.
        positions: The positions that were asked for.
        provenance: What produced them.
    """

    index: pd.DataFrame
    positions: Positions
    provenance: dict[str, Any]
    _states: dict[Point, Tensor]
    _owners: Owners
    _examples: int

    def __getitem__(self, key: Any) -> Tensor:
        site, layer = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        if isinstance(site, str) and (site in OUTSIDE_BLOCKS or isinstance(layer, Integral)):
            point = Point(site, None if site in OUTSIDE_BLOCKS else layer)
            if point in self._states:
                return self._states[point]
        example = ", ".join(repr(part) for part in next(iter(self)) if part is not None)
        raise NotReadError(
            f"{brief(key)} was not read. These are {self._listing()}. Ask for one at a time, as in acts[{example}]."
        )

    def __iter__(self) -> Iterator[Point]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __repr__(self) -> str:
        return f"Activations({len(self.index):,} rows at positions {self.positions}, {self._listing()})"

    def _listing(self) -> str:
        sites = list(dict.fromkeys(point.site for point in self))
        layers = list(dict.fromkeys(point.layer for point in self if point.layer is not None))
        return f"sites {sites}, layers {layers}"


class NotReadError(InputError, KeyError):
    __str__ = InputError.__str__


def readable(backend: Backend, data: Any, *, numbers: Numbers = None) -> Dataset:
    """Data to read activations on. Texts are left unmasked, and whole if they fit the model's context."""
    if isinstance(data, Problems | Task):
        return dataset_for(backend, data, numbers=numbers)
    return Samples(backend, data, max_tokens=max(backend.context, 4), scored=False)


def mean_states(dataset: Dataset, points: Sequence[Point], positions: Positions = "last") -> dict[Point, Tensor]:
    """The mean activation at each point over these positions, in float64."""

    def work(batch: Batch) -> Tally:
        states = batch.run(points=points, logits=False).states
        sums: dict[Any, Tensor] = {point: x.cpu().double().sum(0) for point, x in states.items()}
        return Tally(sums | {"count": torch.tensor(len(states[points[0]]))})

    sums = dataset.total(work, "Mean activations", positions=positions).sums
    return {point: sums[point] / sums["count"] for point in points}


def massive_among(
    backend: Backend, states: Mapping[Point, Tensor], rows: Int[Tensor, " vector"]
) -> Bool[Tensor, " vector"]:
    """Which vectors hold a massive value in any layer. `states` has the residual at every token of these `rows`."""
    stream = torch.stack([states[point].cpu() for point in backend.points(["resid"])])
    return torch.cat([massive_tokens(text) for text in stream.split(rows.bincount().tolist(), dim=1)])


def massive_in(batch: Batch, points: Sequence[Point] = ()) -> tuple[Reading, Bool[Tensor, "batch pos"]]:
    """The reading of a batch at all its positions, and which of those hold a massive value in any layer."""
    reading = batch.run(points=[*points, *batch.backend.points(["resid"])], logits=False)
    assert reading.layout is not None
    real, rows = reading.layout.select("all"), reading.layout.owners("all").rows
    return reading, real.masked_scatter(real, massive_among(batch.backend, reading.states, rows))


def read_activations(
    dataset: Dataset, points: Sequence[Point], positions: Positions, skip_massive: bool = False
) -> Activations:
    """Every row's activations at these positions."""

    def work(batch: Batch) -> Tally:
        reading, massive = massive_in(batch, points) if skip_massive else (batch.run(points=points, logits=False), None)
        assert reading.layout is not None
        layout, owners = reading.layout, reading.layout.owners(positions)
        states: dict[Any, Tensor] = {point: reading.states[point].cpu() for point in points}
        places = {name: getattr(owners, name) for name in ("rows", *_OWNERS)}
        if massive is not None:
            kept = layout.select(positions) & ~massive
            states = {point: x[kept[layout.select("all")]] for point, x in states.items()}
            places = {name: x[kept[layout.select(positions)]] for name, x in places.items()}
        counts = places.pop("rows").bincount(minlength=len(batch.rows)).tolist()
        return Tally(items={name: list(x.split(counts)) for name, x in (states | places).items()})

    items = dataset.total(work, "Activations", positions="all" if skip_massive else positions).items
    rows = torch.arange(len(dataset)).repeat_interleave(torch.tensor([len(own) for own in items["slots"]]))
    values = {name: torch.cat(items.pop(name)) for name in list(items)}
    indices, slots, in_prompt = (values.pop(name) for name in _OWNERS)
    owners = Owners(torch.tensor(dataset.origin)[rows], rows, indices, slots, in_prompt)
    return Activations(_index(dataset, owners), positions, dataset.facts(), values, owners, dataset.size)


def _index(dataset: Dataset, owners: Owners) -> pd.DataFrame:
    backend, rows = dataset.backend, owners.rows.tolist()
    columns: dict[str, Any] = {"example": owners.examples.numpy()}
    if isinstance(dataset, Samples) and dataset.is_split:
        columns["piece"] = [dataset.pieces[row].number for row in rows]
    columns["position"] = owners.indices.numpy()
    if (tokens := dataset.token_rows()) is not None:
        ids = [tokens[row][position] for row, position in zip(rows, owners.indices.tolist(), strict=True)]
        text_of = cache(backend.tokenizer.decode if backend.has_tokenizer else str)
        columns |= {"token": list(map(text_of, ids)), "token_id": ids}
    return pd.DataFrame(columns)
