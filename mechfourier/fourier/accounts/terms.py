"""The functions of two operands that the accounts are made of. Three numbers give each one.

A wave has a period, a phase and a height. An entry of a table has a height, and holds for one remainder of a modulus,
for a run of digits such as 8 to 1, for one pair of digits, between two bounds, or where there is a carry.
"""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from mechfourier.fourier.hidden.waves import Waves

Label = tuple[str, str, str]
"""A kind, the quantity that it is of, and its form. The entries of one table share theirs."""
_PLACES = {"units": 1, "tens": 10, "hundreds": 100}
_MODULI = (*range(2, 10), 11, 12, 13, 15, 20, 25, 50, 100)  # 10 is the units digit.
_CYCLE = 300  # The periods divide a multiple of this, so 2, 2.5, 3, 10/3, 5, 10 and 100 are among them.
_MOST_BOUNDS = 80


@dataclass(frozen=True)
class Terms:
    """Some functions at each pair of operands. On the `fitted` first rows, each one's columns are orthonormal."""

    labels: list[Label]
    columns: Float[Tensor, "term column row"]
    fitted: int


def accounts_of(operands: Int[Tensor, "row 2"], fitted: int) -> dict[str, Terms]:
    """The terms of "waves" and of "tables"."""
    a, b = operands.T
    waves: dict[Label, Tensor] = {}
    tables: dict[Label, Tensor] = {}
    for name, size in _PLACES.items():
        tables["carry", "a + b", f"from the {name}"] = (a % (10 * size) + b % (10 * size) >= 10 * size)[:, None]
        tables["carry", "a − b", f"from the {name}"] = (a % (10 * size) < b % (10 * size))[:, None]
        tables["table", "a and b", f"{name} digit"] = one_hot(10 * (a // size % 10) + b // size % 10)
    for of, values in {"a": a, "b": b, "a + b": a + b, "a − b": a - b}.items():
        span = int(values.max() - values.min()) + 1
        cycle = _CYCLE * math.ceil(4 * span / _CYCLE)  # No wave is then far out of step with the nearest one.
        # Periods nearer to 2 would pass for it. The parity of a − b is that of a + b.
        periods = [cycle / count for count in range(1, (cycle - cycle // max(span, 2)) // 2)] + [2.0] * (of != "a − b")
        columns = Waves(tuple(periods), whole=False)(values.double()).float()[:, None].split(2, dim=2)
        waves |= {("wave", of, f"period {period:.5g}"): own for period, own in zip(periods, columns, strict=True)}
        for name, size in _PLACES.items():
            tables["residues", of, f"{name} digit"] = one_hot(values // size % 10)
            past = (values[:, None] // size - torch.arange(10)) % 10  # How far past each first digit of a run.
            tables["run", of, name] = torch.cat([past < length for length in range(2, 6)], dim=1)
        # With fewer repeats, a modulus would explain much of any function of the quantity.
        tables |= {("residues", of, f"mod {own}"): one_hot(values % own) for own in _MODULI if 4 * own <= span}
        step = next(step for step in (1, 2, 5, 10, 20, 50) if span <= step * _MOST_BOUNDS)
        bounds = torch.combinations(step * torch.arange(values.min() // step, values.max() // step + 2))
        inside = ((bounds[:, 0] <= values[:, None]) & (values[:, None] < bounds[:, 1])).split(1, dim=1)
        for (low, high), own in zip(bounds.tolist(), inside, strict=True):
            tables["range", of, f"{low} to {high - 1}"] = own
    entries = {label: own[..., None].bool() for label, own in tables.items()}
    return {"waves": _orthonormal(waves, fitted), "tables": _orthonormal(entries, fitted)}


def _orthonormal(terms: dict[Label, Tensor], fitted: int) -> Terms:
    columns = torch.cat(list(terms.values()), dim=1).float()
    columns -= columns[:fitted].mean(0)
    for place, column in enumerate(columns.unbind(2)):
        for earlier in columns.unbind(2)[:place]:
            column -= earlier * (earlier * column)[:fitted].sum(0)
        length = column[:fitted].norm(dim=0)
        column *= torch.where(length > 1e-3, 1 / length, 0)  # Such as the sine of period 2.
    labels = [label for label, own in terms.items() for _ in range(own.shape[1])]
    return Terms(labels, columns.permute(1, 2, 0).contiguous(), fitted)
