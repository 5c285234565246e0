"""The regressions behind fitted planes, one layer at a time. No model is involved."""

from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.data import Problems
from mechfourier.fourier.hidden.planes.quantities import Quantity, held_out_together
from mechfourier.fourier.hidden.reading import Folds, Ridge, Tokens, WaveScore, judged, p_values, scrambles
from mechfourier.fourier.hidden.waves import Waves, centred, named, reader_of, unexplained, writer_of

_COLUMNS = ["layer", "period", "r2", "r2_low", "r2_high", "token_r2", "gain", "gain_low", "gain_high"]
_MOST_DRAWN = 500
_DISTINCT = 0.05  # Waves with less variance of their own than this cannot be told from the others.


class Sample(NamedTuple):
    """The `problems` whose states are kept: their `rows` among all, their `tokens`, and which of them are `scored`."""

    problems: Problems
    rows: list[int]
    tokens: Tokens
    scored: Int[Tensor, " scored"]


class Target:
    """One quantity's waves, and those of the same values in scrambled orders. Layers are added to it one by one."""

    def __init__(self, quantity: Quantity, waves: Waves, sample: Sample, controls: int, seed: int) -> None:
        self.quantity, self.waves, self.features = quantity, waves, waves(quantity.values)
        self._values, self._scored = quantity.values[sample.rows], sample.scored
        generator = torch.Generator().manual_seed(seed)
        self._folds = Folds.of(
            held_out_together(sample.problems, sample.tokens.prompts, self._values.tolist()), generator
        )
        self._score = WaveScore(waves, self._values, sample.tokens, self._folds, sample.scored)
        distinct, which = self._values.unique(return_inverse=True)
        self._in_orders = waves(distinct)[scrambles(len(distinct), controls, generator)[:, which]]
        self._rows: list[dict[str, float]] = []
        self._layers: list[tuple[Tensor, ...]] = []

    def add(self, layer: int, kept: Ridge, covariation: Float[Tensor, "width wave"], ridge: Tensor) -> None:
        """The scores come from the kept states, and the planes from the regression on all problems."""
        held_out, writer = kept.without(self._folds.rows), writer_of(self.features, covariation)
        read = (self._in_orders - held_out.misses(self._in_orders))[:, self._scored]
        r2 = self.waves.r2(self._in_orders[:, self._scored], read)
        self._layers.append((writer, reader_of(writer, ridge), read[0, :_MOST_DRAWN].float(), r2))
        self._rows += [{"layer": layer, **row} for row in self._score.rows(held_out)]

    def fields(self) -> dict[str, Any]:
        """What `Planes` holds of this quantity."""
        writers, readers, readings, r2 = map(torch.stack, zip(*self._layers, strict=True))
        by_order = r2.transpose(0, 1).flatten(1)
        table = pd.DataFrame(self._rows, columns=_COLUMNS, dtype=float).astype({"layer": int})
        draws = table[["layer", "period"]].merge(pd.DataFrame({"draw": range(len(by_order) - 1)}), how="cross")
        return {
            "table": judged(table.assign(control_r2=by_order[1:].mean(0), p_value=p_values(by_order)), "r2"),
            "draws": draws.assign(r2=by_order[1:].T.flatten()),
            "of": self.quantity.name,
            "periods": self.waves.periods,
            "whole": self.waves.whole,
            "writers": writers,
            "readers": readers,
            "wave_mean": self.features.mean(0),
            "values": self._values[self._scored][:_MOST_DRAWN],
            "readings": readings,
        }

    def notes(self) -> list[str]:
        """What these periods, over these values, cannot show."""
        waves, features, notes = self.waves, self.features, []
        blurred = [
            period
            for place, period in enumerate(waves.periods)
            if own_share(waves, features, features[:, waves.owners != place])[place] < _DISTINCT
        ]
        if blurred:
            notes.append(
                f"Over these values, the waves of periods {named(blurred)} nearly follow from the other periods' "
                "waves. The planes can be turned together, but each alone means little."
            )
        residues = len(features.round(decimals=9).unique(dim=0)) if waves.periods else 0
        if residues > 3 and torch.linalg.matrix_rank(centred(features), atol=1e-6) == residues - 1:
            notes.append(
                f"Together these periods span every function of {residues} remainders. Success with all of them shows "
                "where the remainder is held, and not that it is made of waves."
            )
        return notes


def own_share(waves: Waves, features: Float[Tensor, "row wave"], others: Tensor) -> Float[Tensor, " period"]:
    """The share of each period's variance that other waves do not explain. It is NaN where there is no variance."""
    return 1 - waves.r2(features, features - unexplained(features, others))
