"""`mf.activations`."""

from collections.abc import Sequence
from dataclasses import replace

from mechfourier.core.edit import Point, Positions
from mechfourier.core.errors import warn
from mechfourier.core.result import provenance
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.massive import massive_positions
from mechfourier.engine.states import Activations, read_activations


def activations_of(dataset: Dataset, points: Sequence[Point], where: Positions, skip_massive: bool) -> Activations:
    if where != "all" and len(set(dataset.origin)) < len(dataset):
        warn("Some texts are split into pieces, and the positions are read in each piece. See `index['piece']`.")
    found = read_activations(dataset, points, where, massive_positions(dataset) if skip_massive else None)
    return replace(found, provenance=provenance(**found.provenance, skip_massive=skip_massive))
