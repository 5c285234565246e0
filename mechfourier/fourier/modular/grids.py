"""One neuron, head or direction over the grid of a task's operands, with its two-dimensional spectrum."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import as_list
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import LEVEL
from mechfourier.data import Problems, Task, check_template
from mechfourier.fourier.arguments import one_position
from mechfourier.fourier.hidden.reading import is_undecided, scramble_count
from mechfourier.fourier.modular.pairs import pairs_for
from mechfourier.fourier.modular.units import read_unit
from mechfourier.plots import modular as plots
from mechfourier.study import Numbers, Study

MAX_CELLS = 250_000
USUAL_OPERANDS = 40  # A whole number of each of the periods 2, 2.5, 4, 5 and 10.
_LINES = ("a", "b", "a + b", "a − b")
_FLAT = 1e-12


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class OperandGrid(Result):
    """One row for each wave over the grid, the strongest first, with its `share` of the variance.

    A wave is `cos(2π (frequency_a · a / rows + frequency_b · b / columns) + phase)`, and `along` says whether that is a
    function of a, b, a + b or a − b. For a model that reads text, `period_a` and `period_b` say the same in numbers.
    The `p_value` sets it against the strongest wave of the same grid with its operands in a scrambled order.

    Attributes:
        grid: The value at each pair, `[a, b]`.
        spectrum: Each term's share, `[frequency_a, frequency_b]`, in the order of `torch.fft.fft2`. Two make a wave.
        a: The values of the first operand.
        b: The values of the second.
        unit: What was read.
    """

    title = "Grid of operands"
    glossary: ClassVar = {
        "frequency_a": ("label", "How many times the wave repeats across the values of a."),
        "frequency_b": ("label", "How many times it repeats across the values of b. The sign gives its slant."),
        "period_a": ("label", "After how many values of a the wave repeats."),
        "period_b": ("label", "After how many values of b the wave repeats."),
        "along": ("label", "What the wave is a function of."),
        "share": ("share", "Its share of the variance over the grid."),
    }

    grid: Float[Tensor, "a b"]
    spectrum: Float[Tensor, "a b"]
    a: range
    b: range
    unit: str

    def summary(self) -> str:
        top, opening = self.table.iloc[0], f"Over {len(self.a)} by {len(self.b)} operands, {self.unit}"
        if top["share"] == 0:
            return f"{opening} never varies."
        by_line = self.table.groupby("along")["share"].sum()
        parts = ", ".join(f"{by_line.get(line, 0):.0%} with {line}" for line in _LINES)
        sentence = f"{opening} varies {parts}. Its strongest wave, {self._name(top)}, holds {top['share']:.1%}"
        if is_undecided(top["p_value"], self.provenance):
            return f"{sentence}, but too few orders were scrambled to decide whether that is more than chance."
        if top["p_value"] > LEVEL:
            return f"{sentence}, no more than with the operands in a scrambled order (p = {top['p_value']:.2g})."
        return f"{sentence}."

    def _name(self, wave: pd.Series) -> str:
        if wave["along"] not in _LINES:
            return f"frequency {wave['frequency_a']} in a with {wave['frequency_b']} in b"
        axis = "b" if wave["along"] == "b" else "a"
        if "period_a" in wave:
            return f"period {wave[f'period_{axis}']:.3g} in {wave['along']}"
        return f"frequency {wave[f'frequency_{axis}']} in {wave['along']}"

    def overview(self) -> pd.DataFrame:
        """The ten strongest waves."""
        return self.table.head(10)

    def figure(self) -> Figure:
        return plots.grid_and_spectrum(
            self.grid.numpy(),
            self.spectrum.numpy(),
            (self.a, self.b),
            by_period="period_a" in self.table,
            title=f"{self.provenance['model']}: {self.unit}",
        )


def operand_grid(
    model: Any,
    problems: Problems | Task | str | int,
    *,
    layer: int | None = None,
    neuron: int | None = None,
    head: int | None = None,
    direction: Any = None,
    attends_to: str | int | None = None,
    site: str | None = None,
    position: str | int = "last",
    operands: Any = None,
    numbers: Numbers = None,
    controls: int | None = None,
    seed: int = 0,
) -> OperandGrid:
    """Read one neuron, head or direction on every pair of operands, and take the two-dimensional transform.

    Args:
        model: A TransformerLens decoder.
        problems: A template such as "{a} + {b} =", a task (whose first template is used), the modulus of a model
            without a tokenizer, or problems that know their operands and hold every pair. Repeats are averaged.
        layer: The layer to read. By default, the last.
        neuron: Read this MLP neuron.
        head: Read what this head writes: along `direction`, or by default along its first principal component.
        direction: A vector as wide as the residual stream. The state is read along it, at unit length.
        attends_to: With `head`, read its attention to this position instead, such as "a".
        site: Where `direction` is read: "resid" (the default), "attn", "mlp" or "embed".
        position: The position to read: "last", "a", "b" or an index.
        operands: For a template or a task, the consecutive values of both operands. By default the task's first 40,
            or 0 to 39.
        numbers: The number space whose spelling the prompts use.
        controls: How many scrambled orders of the operands the waves are ranked among. By default, 19.
        seed: Fixes those orders.
    """
    asked, count = _problems_for(model, problems, operands), scramble_count(controls)
    study, pairs = Study(model, asked, numbers, seed=seed), torch.tensor(asked.operands)
    a, b = _axes(pairs)
    unit = {"neuron": neuron, "head": head, "direction": direction, "attends_to": attends_to, "site": site}
    values, name = read_unit(study, one_position("position", position), layer, **unit)

    cells = (pairs[:, 0] - a.start) * len(b) + pairs[:, 1] - b.start
    grid = (cells.bincount(values) / cells.bincount()).view(len(a), len(b))
    spectrum = grid_spectrum(grid)
    table = wave_table(spectrum)
    if not study.numbers.ids:
        table.insert(2, "period_a", len(a) / table["frequency_a"].replace(0, math.nan))
        table.insert(3, "period_b", len(b) / table["frequency_b"].abs().replace(0, math.nan))
    # Whole rows and columns change places, since any network's units vary with each operand's own tokens.
    rng, as_strong = np.random.default_rng(seed), np.zeros(len(table))
    for _ in range(count):
        orders = {axis: _scrambled(axis, study.numbers.by_digit, rng) for axis in (a, b)}
        as_strong += wave_table(grid_spectrum(grid[orders[a]][:, orders[b]]))["share"].max() >= table["share"] - 1e-9
    table["p_value"] = (1 + as_strong) / (1 + count) if count else math.nan
    made = study.provenance(unit=name, position=position, prompt=asked.prompts[0], controls=count)
    return OperandGrid(
        table=table, grid=grid, spectrum=spectrum, a=a, b=b, unit=name, provenance=made, notes=study.notes
    )


def grid_spectrum(grid: Float[Tensor, "a b"]) -> Float[Tensor, "a b"]:
    """Each term's share of the variance."""
    if grid.var() <= _FLAT * grid.square().mean():
        return torch.zeros_like(grid)
    power = torch.fft.fft2(grid - grid.mean()).abs().square()
    return power / power.sum()


def wave_table(spectrum: Float[Tensor, "a b"]) -> pd.DataFrame:
    """The terms (k, l) and (−k, −l) as one wave, the strongest first."""
    rows, columns = spectrum.shape
    down, across = (index.ravel() for index in np.indices(spectrum.shape))
    own, mirror = down * columns + across, -down % rows * columns + -across % columns
    shares = spectrum.numpy().ravel() * np.where(own == mirror, 1, 2)
    # Frequencies are compared as fractions of their axes, which need not be equally long.
    lines = [across == 0, down == 0, down * columns == across * rows, down * columns == (columns - across) * rows]
    table = pd.DataFrame(
        {
            "frequency_a": down,
            "frequency_b": np.where(2 * across > columns, across - columns, across),
            "along": np.select(lines, _LINES, "neither"),
            "share": shares,
        }
    )
    return table[(own > 0) & (own <= mirror)].sort_values("share", ascending=False, kind="stable", ignore_index=True)


def _scrambled(values: range, by_digit: bool, rng: np.random.Generator) -> np.ndarray:
    """A random order. Written by digit, numbers keep their decades, and every decade gets one order of the digits."""
    if not by_digit:
        return rng.permutation(len(values))
    decades, digits = np.divmod(np.array(values), 10)
    decades -= decades[0]
    # A last decade or a first that is not whole stays in its place, so that the digits still repeat every ten.
    whole, places = np.flatnonzero(np.bincount(decades) == 10), np.arange(decades[-1] + 1)
    places[whole] = rng.permutation(whole)
    ranks, is_first, is_last = np.arange(10), np.arange(10) >= digits[0], np.arange(10) <= digits[-1]
    for kind in range(4):
        alike = np.flatnonzero(2 * is_first + is_last == kind)
        ranks[alike] = rng.permutation(alike)
    return np.lexsort((ranks[digits], places[decades]))


def _problems_for(model: Any, given: Any, operands: Any) -> Problems:
    if not isinstance(given, Task | str):
        if operands is not None:
            raise InputError("operands= fills in a template or a task. Problems and a modulus bring their own.")
        if not isinstance(given, Problems):
            return pairs_for(model, given).problems()
        if not given.operands:
            raise InputError(
                "These problems do not know their operands. Pass a template such as '{a} + {b} =', or give "
                "operands= to mf.Problems or operand_positions= to from_tokens."
            )
        return given
    if isinstance(given, str):
        template, values = given, list(range(USUAL_OPERANDS))
    elif given.templates and given.train.operands:
        template = given.templates[0]
        values = sorted({value for pair in given.train.operands for value in pair})[:USUAL_OPERANDS]
    else:
        raise InputError("This task has no template to fill in. Pass a template, or one of its splits.")
    check_template(template, "a", "b")
    values = values if operands is None else as_list("operands", operands)
    if not all(isinstance(value, int) for value in values) or not 2 <= len(values) <= math.isqrt(MAX_CELLS):
        raise InputError(f"operands= takes 2 to {math.isqrt(MAX_CELLS)} consecutive whole numbers, such as range(40).")
    facts = [(a, b, a + b) for a, b in product(values, repeat=2)]  # Nothing is scored, so any answer will do.
    return Problems._phrased([template] * len(facts), facts)


def _axes(pairs: Tensor) -> tuple[range, range]:
    a, b = (range(int(values.min()), int(values.max()) + 1) for values in pairs.T)
    if len(a) * len(b) > MAX_CELLS:
        raise InputError(f"These operands span {len(a):,} by {len(b):,} values; the limit is {MAX_CELLS:,} pairs.")
    if (covered := len(pairs.unique(dim=0)) / (len(a) * len(b))) < 1 or min(len(a), len(b)) < 2:
        raise InputError(
            f"These problems cover {math.floor(100 * covered)}% of their grid of {len(a)} by {len(b)} operands. A "
            "spectrum needs every pair of two or more values. Pass the task or a template."
        )
    return a, b
