"""What a batch contributes to a result, in a form that adds up in flat memory."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.errors import InputError


@dataclass
class Tally:
    """What a batch contributes to a result, and also the total of all batches.

    Attributes:
        sums: Added up over batches, in double precision.
        maxima: The elementwise largest over batches.
        rows: Tensors with one row for each input. The total has them in input order.
        items: Lists with one entry for each input, of any kind.
    """

    sums: dict[Any, Tensor] = field(default_factory=dict)
    maxima: dict[Any, Tensor] = field(default_factory=dict)
    rows: dict[Any, Tensor] = field(default_factory=dict)
    items: dict[Any, list[Any]] = field(default_factory=dict)

    def add(self, part: "Tally", rows: list[int], size: int) -> None:
        for name, value in part.sums.items():
            value = value.cpu().to(torch.complex128 if value.is_complex() else torch.float64)
            if name in self.sums and self.sums[name].shape != value.shape:
                raise InputError(
                    f"A total cannot add {list(value.shape)} to {list(self.sums[name].shape)}. Each batch must give "
                    "the same shape, so sum over its vectors first."
                )
            self.sums[name] = self.sums[name] + value if name in self.sums else value
        for name, value in part.maxima.items():
            self.maxima[name] = torch.maximum(self.maxima.get(name, value.cpu()), value.cpu())
        index = torch.tensor(rows, dtype=torch.long)
        for name, value in part.rows.items():
            if name not in self.rows:
                self.rows[name] = torch.zeros(size, *value.shape[1:], dtype=value.dtype)
            self.rows[name][index] = value.cpu()
        for key, values in part.items.items():
            if key not in self.items:
                self.items[key] = [None] * size
            for row, item in zip(rows, values, strict=True):
                self.items[key][row] = item

    def of_rows(self, rows: list[int]) -> "Tally":
        return Tally(
            self.sums,
            self.maxima,
            {name: value[rows] for name, value in self.rows.items()},
            {name: [values[row] for row in rows] for name, values in self.items.items()},
        )
