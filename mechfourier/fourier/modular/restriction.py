"""The logits scored again with only some frequencies, or without them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError
from mechfourier.fourier.modular import measures
from mechfourier.fourier.modular.pairs import UNDEFINED, Pairs
from mechfourier.study import Draws

Chosen = Bool[Tensor, "a b"]


class PairScores(NamedTuple):
    """Each pair's loss, and whether its top token is the answer. Only the `defined` pairs count."""

    losses: Float[Tensor, "a b"]
    hits: Bool[Tensor, "a b"]
    defined: Bool[Tensor, "a b"]

    def loss(self, among: Chosen | None = None) -> float:
        return float(self.losses[self._counted(among)].mean())

    def accuracy(self, among: Chosen | None = None) -> float:
        return float(self.hits[self._counted(among)].double().mean())

    def _counted(self, among: Chosen | None) -> Tensor:
        return self.defined if among is None else self.defined & among


class Restriction:
    """One model's logits on all pairs, with frequencies kept or taken out.

    For addition, a frequency is its terms (k, k) and (−k, −k) in the transform over (a, b). For any other operation,
    it is the wave along the answer axis.
    """

    def __init__(self, logits: Float[Tensor, "a b token"], pairs: Pairs) -> None:
        self._logits, self._answers, self._modulus = logits, pairs.answers, pairs.modulus
        self._by_sum = measures.mean_by_sum(logits) if pairs.is_addition else None

    def shares(self) -> Float[Tensor, " frequency"]:
        """Each frequency's share of the power along the answer axis."""
        return measures.frequency_shares(self._logits[..., : self._modulus][self._answers != UNDEFINED])

    def intact(self) -> PairScores:
        return self._scored(self._logits)

    def restricted(self, frequencies: Sequence[int]) -> PairScores:
        kept = self._waves([0, *frequencies])
        if self._by_sum is None:
            kept[..., self._modulus :] = self._logits[..., self._modulus :]
        return self._scored(kept)

    def excluded(self, frequencies: Sequence[int]) -> PairScores:
        return self._scored(self._logits - self._waves(frequencies))

    def scores(self, frequencies: Sequence[int]) -> dict[str, float]:
        """The accuracy and the loss, restricted to these frequencies and with them excluded."""
        scores: dict[str, float] = {}
        for kind, own in (("restricted", self.restricted(frequencies)), ("excluded", self.excluded(frequencies))):
            scores |= {f"{kind}_accuracy": own.accuracy(), f"{kind}_loss": own.loss()}
        return scores

    def others(self, keys: Sequence[int], draws: Draws) -> list[list[int]]:
        """Sets of as many frequencies, none of them a key one. There are none if too few are left to draw from."""
        others = [frequency for frequency in range(1, self._modulus // 2 + 1) if frequency not in keys]
        return draws.subsets("frequencies", others, len(keys)) if keys else []

    def _waves(self, frequencies: Sequence[int]) -> Tensor:
        if self._by_sum is None:
            return measures.waves_of_answer(self._logits, frequencies)
        return measures.waves_of_sum(self._by_sum, frequencies)

    def _scored(self, logits: Tensor) -> PairScores:
        # In double precision, since a model that has grokked has a loss below what single precision resolves.
        rows = zip(logits, self._answers.clamp(min=0), strict=True)
        losses = torch.stack([cross_entropy(row.double(), answers, reduction="none") for row, answers in rows])
        return PairScores(losses, logits.argmax(-1) == self._answers, self._answers != UNDEFINED)


def as_frequencies(given: Indices | None, modulus: int) -> list[int] | None:
    """The frequencies that a user named, or None."""
    if given is None:
        return None
    frequencies = list(as_indices("frequencies", given))
    if not frequencies or not all(1 <= frequency <= modulus // 2 for frequency in frequencies):
        raise InputError(
            f"frequencies= takes one or more of 1 to {modulus // 2}. Modulo {modulus}, the frequencies k and "
            f"{modulus} − k are the same wave."
        )
    return frequencies
