"""Working through inputs batch by batch, on one process or many, in flat memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor

from mechfourier.core.options import current_options, progress
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.devices import failing_together, from_every_process, is_shared, my_batches
from mechfourier.models.hooks import evaluating, has_foreign_hooks


@dataclass
class Tally:
    """What a batch contributes to a result, and also the total of all batches.

    Attributes:
        sums: Added up over batches, in double precision.
        maxima: The elementwise largest over batches.
        rows: Tensors with one row for each input. The total has them in input order.
        items: Likewise, but lists of anything.
    """

    sums: dict[Any, Tensor] = field(default_factory=dict)
    maxima: dict[Any, Tensor] = field(default_factory=dict)
    rows: dict[Any, Tensor] = field(default_factory=dict)
    items: dict[Any, list[Any]] = field(default_factory=dict)

    def add(self, part: "Tally", rows: list[int], size: int) -> None:
        for name, value in part.sums.items():
            value = value.cpu().to(torch.complex128 if value.is_complex() else torch.float64)
            self.sums[name] = self.sums[name] + value if name in self.sums else value
        for name, value in part.maxima.items():
            self.maxima[name] = torch.maximum(self.maxima.get(name, value.cpu()), value.cpu())
        for name, value in part.rows.items():
            if name not in self.rows:
                self.rows[name] = torch.zeros(size, *value.shape[1:], dtype=value.dtype)
            self.rows[name][rows] = value.cpu()
        for name, values in part.items.items():
            if name not in self.items:
                self.items[name] = [None] * size
            for row, item in zip(rows, values, strict=True):
                self.items[name][row] = item

    def of_rows(self, rows: list[int]) -> "Tally":
        return Tally(
            self.sums,
            self.maxima,
            {name: value[rows] for name, value in self.rows.items()},
            {name: [values[row] for row in rows] for name, values in self.items.items()},
        )


def may_shortcut(anatomy: Anatomy) -> bool:
    """Whether nothing is watching that could tell a shortcut from a plain run."""
    return current_options().fast and not has_foreign_hooks(anatomy)


def token_budget(anatomy: Anatomy) -> int:
    return current_options().batch_tokens or (1024 if anatomy.device.type == "cpu" else 8192)


def padded_batches(anatomy: Anatomy, lengths: Sequence[int], *, reorder: bool) -> list[list[int]]:
    """Batches whose padded size fits the token budget. Reordering by length leaves less padding."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__) if reorder else range(len(lengths))
    budget, most = token_budget(anatomy), current_options().batch_size
    batches: list[list[int]] = []
    width = 0
    for row in order:
        width = max(width, lengths[row])
        if not batches or len(batches[-1]) == most or width * (len(batches[-1]) + 1) > budget:
            batches.append([])
            width = lengths[row]
        batches[-1].append(row)
    return batches


def over_batches(
    anatomy: Anatomy, batches: Iterable[list[int]], work: Callable[[list[int]], Tally], description: str
) -> Tally:
    """Total `work` over the batches. A batch that runs out of memory is halved, and so are those after it."""
    batches = list(batches)
    size = sum(map(len, batches))
    batches = my_batches(anatomy, batches)
    total, most = Tally(), size
    mine = [row for rows in batches for row in rows]
    with failing_together(anatomy), evaluating(anatomy), progress(None, description, total=len(mine)) as bar:
        for waiting in batches:
            while rows := waiting[:most]:
                try:
                    part = work(rows)
                except (RuntimeError, MemoryError) as error:
                    if len(rows) == 1 or not is_out_of_memory(error):
                        raise
                    most = len(rows) // 2
                    continue
                total.add(part, rows, size)
                bar.update(len(rows))
                waiting = waiting[len(rows) :]
    if not is_shared():
        return total
    merged = Tally()
    for part, rows in from_every_process(anatomy, (total.of_rows(mine), mine)):
        merged.add(part, rows, size)
    return merged


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)
