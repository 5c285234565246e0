"""The regressions behind fitted planes, one layer at a time. No model is involved."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.fourier.hidden.planes.quantities import Quantity
from mechfourier.fourier.hidden.reading import Folds, Ridge, Tokens, WaveScore, judged, p_values, scrambles
from mechfourier.fourier.hidden.waves import Waves, reader_of, writer_of

_COLUMNS = ["layer", "period", "r2", "r2_low", "r2_high", "token_r2", "gain", "gain_low", "gain_high"]
_MOST_DRAWN = 500


class Sample(NamedTuple):
    """The problems whose states are kept: their `rows` among all, their `tokens`, and which of them are `scored`."""

    rows: list[int]
    tokens: Tokens
    scored: Int[Tensor, " scored"]


class LayerFit(NamedTuple):
    writer: Float[Tensor, "wave width"]
    reader: Float[Tensor, "width wave"]
    readings: Float[Tensor, "scored wave"]
    r2: Float[Tensor, "order period"]
    rows: list[dict[str, float]]


class Target:
    """One quantity's waves, and those of the same values in scrambled orders.

    Args:
        keys: For each row of the sample. Rows with the same key are held out together.
    """

    def __init__(
        self, quantity: Quantity, waves: Waves, sample: Sample, keys: Sequence[Hashable], controls: int, seed: int
    ) -> None:
        self.quantity, self.waves, self.features = quantity, waves, waves(quantity.values)
        generator, self._scored = torch.Generator().manual_seed(seed), sample.scored
        self._values, self._folds = quantity.values[sample.rows], Folds.of(keys, generator)
        self._score = WaveScore(waves, self._values, sample.tokens, self._folds, sample.scored)
        distinct, which = self._values.unique(return_inverse=True)
        self._in_orders = waves(distinct)[scrambles(len(distinct), controls, generator)[:, which]]

    def fit(
        self, kept: Ridge, covariation: Float[Tensor, "width wave"], ridge: Float[Tensor, "width wave"]
    ) -> LayerFit:
        """The scores come from the kept states, and the planes from this target's regression on all problems."""
        held_out, writer = kept.without(self._folds.rows), writer_of(self.features, covariation)
        read = torch.stack([own - held_out.misses(own) for own in self._in_orders])[:, self._scored]
        r2 = self.waves.r2(self._in_orders[:, self._scored], read)
        readings = read[0, :_MOST_DRAWN].float()
        return LayerFit(writer, reader_of(writer, ridge), readings, r2, list(self._score.rows(held_out)))

    def fields(self, fits: dict[int, LayerFit]) -> dict[str, Any]:
        """What `Planes` holds of this quantity, from each layer's fit."""
        r2 = torch.stack([fit.r2 for fit in fits.values()], dim=1)
        table = pd.DataFrame(
            [{"layer": layer, **row} for layer, fit in fits.items() for row in fit.rows], None, _COLUMNS
        )
        table = table.astype(float).astype({"layer": int})
        table = table.assign(control_r2=r2[1:].mean(0).flatten(), p_value=p_values(r2).flatten())
        draws = table[["layer", "period"]].merge(pd.DataFrame({"draw": range(len(r2) - 1)}), how="cross")
        return {
            "table": judged(table, "r2"),
            "draws": draws.assign(r2=r2[1:].permute(1, 2, 0).flatten()),
            "of": self.quantity.name,
            "periods": self.waves.periods,
            "whole": self.waves.whole,
            "writers": torch.stack([fit.writer for fit in fits.values()]),
            "readers": torch.stack([fit.reader for fit in fits.values()]),
            "wave_mean": self.features.mean(0),
            "values": self._values[self._scored][:_MOST_DRAWN],
            "readings": torch.stack([fit.readings for fit in fits.values()]),
        }
