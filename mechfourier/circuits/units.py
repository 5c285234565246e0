"""The units that a trace ranks, and patching any of them."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from mechfourier.circuits.pairs import Pairs, Position, span_name
from mechfourier.core.edit import Indices, Point
from mechfourier.core.errors import check_choice
from mechfourier.data import Problems
from mechfourier.interventions import patch_from
from mechfourier.study import Draws, Intervention, Parts

SITES = {"heads": "head", "neurons": "neuron", "layers": None}
UNIT = ["layer", "unit", "position"]
_FEWEST_SETS = 20  # The real set, and the 19 draws that one verdict needs.


def points_of(parts: Parts, over: str, layers: Indices | None) -> tuple[Point, ...]:
    check_choice("over", over, SITES)
    return parts.points(parts.writers() if (site := SITES[over]) is None else [site], layers)


def unit_table(parts: Parts, over: str, points: tuple[Point, ...], positions: list[Position]) -> pd.DataFrame:
    """Every `layer`, `unit` and `position`. Over layers, the units are "attn" and "mlp"."""
    units = [
        (point.layer, unit)
        for point in points
        for unit in ([point.site] if over == "layers" else range(parts.units(point)))
    ]
    table = pd.DataFrame(units, columns=["layer", "unit"])
    return pd.concat([table.assign(position=position) for position in positions], ignore_index=True)


def patches(
    units: pd.DataFrame, over: str, sources: Problems, name_of: Callable[[Position], Any] = lambda position: position
) -> list[Intervention]:
    """The interventions that give some rows of the table their sources' values."""
    grouped: dict[tuple[str, int, Position], list[int]] = {}
    for layer, unit, position in units[UNIT].itertuples(index=False):
        grouped.setdefault((SITES[over] or unit, layer, position), []).append(unit)
    return [
        patch_from(sources, sites=site, layers=layer, positions=name_of(position), units=own if SITES[over] else None)
        for (site, layer, position), own in grouped.items()
    ]


def patches_in(pairs: Pairs, over: str, units: pd.DataFrame) -> list[Intervention]:
    return patches(units, over, pairs.sources.study.data, span_name)


def random_sets(table: pd.DataFrame, chosen: pd.DataFrame, draws: Draws) -> list[pd.DataFrame]:
    """As many random units at the same positions: of the same layers, or of all where those have too few."""
    chosen = table.reset_index().merge(chosen[UNIT]).set_index("index")
    for keys in (["layer", "position"], "position"):
        pools, real = (own.groupby(keys, sort=False).groups for own in (table, chosen))
        groups = [(list(pools[key]), len(own), list(own)) for key, own in real.items()]
        if math.prod(math.comb(len(pool), size) for pool, size, _ in groups) >= _FEWEST_SETS:
            break
    return [table.loc[[row for own in draw for row in own]] for draw in draws.subsets_of_each("units", groups)]
