"""`mf.activations`."""

from dataclasses import replace
from typing import Any

from mechfourier.core.edit import SITES, Indices, Sites, as_positions, as_sites
from mechfourier.core.errors import InputError, warn
from mechfourier.core.result import provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.massive import massive_positions
from mechfourier.engine.states import Activations, read_activations, readable
from mechfourier.models.backends import backend_of


def activations(
    model: Any,
    data: Any,
    *,
    sites: Sites = "resid",
    layers: Indices | None = None,
    positions: str | Indices = "last",
    numbers: Numbers = None,
    max_tokens: int | None = None,
    skip_massive: bool = False,
) -> Activations:
    """Read activations in batches, under whatever `patched` has made active. Padding is never among them.

    Args:
        model: A TransformerLens model.
        data: Anything that `evaluate` takes. Texts are not masked.
        sites: One or several of the sites that `Intervention` lists.
        layers: The layers to read. By default, all. The model is run no further than the last.
        positions: "last", "all", "a", "b", or indices among each example's real tokens.
        numbers: For problems, the number space whose spelling their prompts use.
        max_tokens: Texts are split into pieces of at most this length. By default, the model's context.
        skip_massive: Leave out each token that holds a massive value in any layer. It costs one more whole pass.
    """
    backend, where = backend_of(model), as_positions(positions)
    points = backend.points(as_sites(sites, SITES), layers)
    for point in points:
        backend.tap(point)
    if numbers is not None and not isinstance(data, Problems):
        raise InputError("numbers= says how to write answers, so it needs problems as the data.")
    dataset = readable(backend, data, numbers=numbers, max_tokens=max_tokens)
    if where != "all" and len(set(dataset.origin)) < len(dataset):
        warn("Some texts are split into pieces, and the positions are read in each piece. See `index['piece']`.")
    if (blank := dataset.size - len(set(dataset.origin))) > 0:
        warn(f"{blank:,} texts have no tokens, and so no rows. `index['example']` says which text each row is from.")
    found = read_activations(dataset, points, where, massive_positions(dataset) if skip_massive else None)
    return replace(found, provenance=provenance(**found.provenance, skip_massive=skip_massive))
