"""Why the costly layers cost so much: the massive values and outlier dimensions that pass through them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError
from mechfourier.core.massive import MassiveRule
from mechfourier.outliers.dimensions.weights import norm_weights
from mechfourier.outliers.massive.survey import survey
from mechfourier.outliers.quantization.ladder import Ladder
from mechfourier.outliers.quantization.measures import Judge
from mechfourier.study import Batch, Draws, Study, Trial

EXACT, RANDOM_CHANNELS = "those channels exact", "as many random channels"
_MOST_CHANNELS, _FEWEST_PIECES = 4, 8
_STANDS_OUT = 3  # Times the median dimension or channel.
_LEAST_SUPPLY = 0.1
_WRITERS = {"head": "attn", "neuron": "mlp"}


class Role(NamedTuple):
    """What a layer does to a dimension of the residual stream, and through which of its input channels."""

    verb: str
    dim: int
    kind: str
    channels: list[int]

    def __str__(self) -> str:
        return f"{self.verb} {self.kind} dimension {self.dim}"


def roles_of(ladder: Ladder, study: Study, names: list[str], outliers: Iterable[int] | None) -> dict[str, Role]:
    """The roles of those of the named layers that have one. By default, the norms' weights give the outliers."""
    if not names:
        return {}
    if outliers is None:
        with suppress(InputError):  # A model may have no norms.
            outliers = norm_weights(study.model).overview()["dim"].tolist()
    kinds = dict.fromkeys(outliers or (), "outlier") | dict.fromkeys(survey(study, MassiveRule()).dims(), "massive")
    sites = {name: point for name in names if (point := _site_written(study, ladder.layers[name]))}
    moments, roles = _moments(study, set(sites.values())) if kinds and sites else {}, {}
    for name in names if kinds else ():
        layer, ranges = ladder.layers[name], ladder.maxima(name)
        if name in sites:
            roles[name] = _as_writer(layer.weights()[0].cpu(), ranges, moments[sites[name]], kinds)
        elif layer.width == study.parts.d_model and (dims := _standing_out(ranges, kinds)):
            roles[name] = Role("reads", dims[0], kinds[dims[0]], dims[:_MOST_CHANNELS])
    return {name: role for name, role in roles.items() if role}


def confirmation(
    ladder: Ladder, judge: Judge, study: Study, channels: dict[str, list[int]], controls: int | None
) -> pd.DataFrame:
    """The smallest format's damage, and that with these channels exact, beside as many random ones in each layer."""

    def random_channels(draws: Draws) -> dict[str, list[Any]]:
        pools = [(range(ladder.layers[name].width), len(own), own) for name, own in channels.items()]
        drawn = [dict(zip(channels, own, strict=True)) for own in draws.subsets_of_each("channels", pools)]
        return {RANDOM_CHANNELS: [ladder.rounding(keep_channels=own) for own in drawn]}

    exact = Trial(ladder.rounding(keep_channels=channels), random_channels, direction="fall")
    trials = {"rounded": ladder.rounding(), EXACT: exact}
    study = study.at_most(max(len(study) // 2, _FEWEST_PIECES))
    table = judge.weigh(study, trials, controls=controls, baseline="rounded", label="Testing the cause").table()[1:]
    names = {f"loss{end}": f"damage{end}" for end in ("", "_low", "_high")} | {"control_loss": "control_damage"}
    return table[["condition", *names, "draws", "p_value", "verdict"]].rename(columns=names).reset_index(drop=True)


def _site_written(study: Study, layer: Any) -> Point | None:
    """Where a layer's output joins the residual stream, if it does."""
    for read, written in _WRITERS.items():
        with suppress(InputError):  # A block may have no attention, or no one MLP.
            if study.parts.product(Point(read, layer.layer)).module is layer.products[0].module:
                return Point(written, layer.layer)
    return None


def _moments(study: Study, points: set[Point]) -> dict[Point, Float[Tensor, "3 d_model"]]:
    """For each dimension, the sums of what is written squared, of what was there squared, and of their product."""
    before = {point: Point("resid", point.layer - 1) if point.layer else Point("embed") for point in sorted(points)}

    def sums(batch: Batch) -> dict[Point, Tensor]:
        pairs = {point: (batch[point], batch[earlier].to(batch[point])) for point, earlier in before.items()}
        return {point: torch.stack([new * new, old * old, new * old]).sum(1) for point, (new, old) in pairs.items()}

    return study.total(sums, sites=list(dict.fromkeys([*before, *before.values()])), positions="all", label="Writers")


def _as_writer(weight: Tensor, ranges: Tensor, moments: Tensor, kinds: Mapping[int, str]) -> Role | None:
    """A dimension counts if it stands out in what is written, which is at least half as large as what was there."""
    written, found, product = moments
    if not (dims := [dim for dim in _standing_out(written.sqrt(), kinds) if 4 * written[dim] >= found[dim]]):
        return None
    dim = dims[0]
    supply = (weight[dim].abs() * ranges).topk(min(_MOST_CHANNELS, len(ranges) - 1))
    channels = supply.indices[supply.values >= _LEAST_SUPPLY * supply.values[0]].tolist()
    is_smaller_after = written[dim] + 2 * product[dim] < 0
    return Role("cancels" if is_smaller_after else "writes", dim, kinds[dim], channels)


def _standing_out(sizes: Tensor, dims: Mapping[int, str]) -> list[int]:
    """Those of the dimensions that are far larger than the median one, the largest first."""
    return sorted((dim for dim in dims if sizes[dim] > _STANDS_OUT * sizes.median()), key=lambda dim: -sizes[dim])
