"""The one test of a ranking of neurons: silence the top ones, and as many random ones."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Edit, Point, Positions
from mechfourier.core.verdicts import verdict_sentences
from mechfourier.fourier.wording import removal_sentences
from mechfourier.study import Draws, Evidence, Study, Trial


def silence_top(
    choosing: Study,
    testing: Study,
    merits: Mapping[Point, Float[Tensor, " neuron"]],
    top: int,
    positions: Positions = "last",
    **options: Any,
) -> tuple[list[tuple[Point, int]], Evidence]:
    """The neurons of most merit, best first, and the evidence for the condition "top".

    They are held at their means on `choosing`. Zeroing would also take away a constant that says nothing of the answer.
    """
    every = [(point, neuron) for point, own in merits.items() for neuron in range(len(own))]
    chosen = [every[place] for place in torch.cat(list(merits.values())).argsort(descending=True, stable=True)[:top]]
    real = {point: own for point in merits if (own := tuple(neuron for at, neuron in chosen if at == point))}
    means = choosing.mean(sites="neuron", positions=positions)

    def at_means(neurons: Mapping[Point, tuple[int, ...]]) -> Edit:
        masks = {
            point: torch.isin(torch.arange(len(means[point])), torch.tensor(own)) for point, own in neurons.items()
        }

        def hold(x: Tensor, point: Point) -> Tensor:
            return torch.where(masks[point].to(x.device), means[point].to(x), x)

        return Edit(tuple(neurons), hold, positions, "neurons at their means")

    def random_ones(draws: Draws) -> dict[str, list[Edit]]:
        return {"units": [at_means(neurons) for neurons in draws.units(testing.parts, real)]}

    return chosen, testing.weigh({"top": Trial(at_means(real), random_ones)}, label="Silencing neurons", **options)


def silencing_sentences(removal: pd.DataFrame) -> str:
    """What the table of that evidence shows."""
    without = removal.iloc[1]
    verdict = verdict_sentences({"their removal": without.verdict}, beats="random neurons")
    return f"{removal_sentences('them', without)} {verdict}"
