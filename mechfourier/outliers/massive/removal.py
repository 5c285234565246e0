"""Taking massive values away, and judging what that did."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.edit import Edit, Point, check_below
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.massive import MassiveRule
from mechfourier.interventions import patched
from mechfourier.outliers.massive.survey import Survey, survey
from mechfourier.study import Intervention, Parts, Study

FLOOR = 0.1
"""The least rise in loss that counts as harm."""
_MOST_ROUNDS = 5


@dataclass(frozen=True, init=False, repr=False, eq=False)
class MassiveEdit(Intervention):
    """In some layers and dimensions of the residual stream, replaces each value whose magnitude is above a limit.

    It goes by size and not by position, so it finds the massive tokens of any text. Its control is a random push.

    Args:
        limits: Has the columns `layer`, `dim`, `limit`, and `replacement` unless that is zero.
    """

    _limits: tuple[tuple[int, int, float, float], ...]

    def __init__(self, limits: pd.DataFrame) -> None:
        limits = limits.reindex(columns=["layer", "dim", "limit", "replacement"], fill_value=0.0)
        self._set(_limits=tuple(limits.itertuples(index=False, name=None)))
        self._place(("resid",), limits["layer"].tolist(), "all")

    def describe(self) -> str:
        return f"replace massive values #{fingerprint(self._limits)}"

    def bind(self, parts: Parts) -> Edit:
        check_below("dims", [dim for _, dim, _, _ in self._limits], parts.d_model)
        limits = torch.full([max(parts.layers(self.layers)) + 1, parts.d_model], torch.inf)
        replacements = torch.zeros_like(limits)
        for layer, dim, limit, replacement in self._limits:
            limits[layer, dim], replacements[layer, dim] = limit, replacement

        def replaced(x: Tensor, point: Point) -> Tensor:
            return torch.where(x.abs() > limits[point.layer].to(x.device), replacements[point.layer].to(x), x)

        return self._edit(parts, replaced)


def limits_throughout(study: Study, found: Survey, rule: MassiveRule) -> tuple[pd.DataFrame, bool]:
    """Where to zero so that no layer has a massive value, and whether a run showed that none then does.

    A later layer may write again what was taken away, even in another dimension. That joins the next round.
    """
    limits = found.limits()
    for _ in range(_MOST_ROUNDS):
        with patched(study.model, MassiveEdit(limits)):
            left = survey(study, rule)
        if left.values.empty:
            return limits, True
        limits = pd.concat([limits, left.limits()]).groupby(["layer", "dim"], as_index=False).min()
    return limits, False


def with_effects(table: pd.DataFrame, floor: float) -> pd.DataFrame:
    """Adds the `effect` of each paired `damage`: "harmful", "harmless", or "undecided" if its interval is too wide."""
    is_harmful = (table["damage"] > floor) & (table["damage_low"] > 0)
    return table.assign(
        effect=np.select([is_harmful, table["damage_high"] <= floor], ["harmful", "harmless"], "undecided")
    )
