"""The work of `mf.activations`."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mechfourier.core.edit import Point, Positions, listed_positions
from mechfourier.core.errors import InputError, warn
from mechfourier.core.result import provenance
from mechfourier.data.problems import Problems
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.samples import Samples
from mechfourier.engine.states import Activations, read_activations
from mechfourier.models.devices import check_room
from mechfourier.study.rows import Rows


def activations_of(rows: Rows, points: Sequence[Point], where: Positions, skip_massive: bool) -> Activations:
    if rows.numbers is not None and not isinstance(rows.data, Problems):
        raise InputError("numbers= says how to write answers, so it needs problems as the data.")
    dataset = rows.dataset(scored=False, whole=True)
    if (blank := dataset.size - len(set(dataset.origin))) and not rows.is_part:
        warn(f"{blank:,} texts have no tokens, and so no rows. `index['example']` says which text each row is from.")
    if isinstance(dataset, ProblemSet) and not dataset.spelling.given:
        dataset = dataset.as_written()
    if isinstance(dataset, Samples) and where != "all" and dataset.is_split:
        dataset = _pieces_that_hold(dataset, where)
    _check_fits(dataset, points, where)
    found = read_activations(dataset, points, where, skip_massive)
    if skip_massive and found.index.empty:
        raise InputError(
            f"Every token at positions={where!r} holds a massive value, so skip_massive=True leaves no rows. "
            "Read other positions, or leave it out."
        )
    if skip_massive and (lost := len(set(dataset.origin)) - found.index["example"].nunique()):
        warn(f"{lost:,} examples have only massive tokens there, and so no rows. See `index['example']`.")
    return replace(found, provenance=provenance(**found.provenance, skip_massive=skip_massive))


def _check_fits(dataset: Dataset, points: Sequence[Point], where: Positions) -> None:
    backend, tokens = dataset.backend, dataset.token_rows() or ()
    vectors = sum(map(len, tokens)) if tokens and where == "all" else len(dataset) * len(listed_positions(where))
    width = sum(backend.units(point) if point.site == "neuron" else backend.d_model for point in points)
    remedy = "Read fewer layers= or positions=, or sum what you need with Study.total."
    check_room(torch.device("cpu"), vectors * width, f"The activations of {vectors:,} tokens", remedy)


def _pieces_that_hold(texts: Samples, where: Positions) -> Samples:
    """A position counts in the whole text: from the start of its first piece, or from the end of its last."""
    from_start = {isinstance(position, int) and position >= 0 for position in listed_positions(where)}
    if len(from_start) > 1:
        raise InputError(
            f"Some texts are longer than {texts.max_tokens:,} tokens and are split, so positions={where} lie in "
            "different pieces. Read those that count from the start, and those from the end, in two calls."
        )
    rows = [
        row for row, piece in enumerate(texts.pieces) if piece.number == (0 if any(from_start) else piece.count - 1)
    ]
    if not rows:
        raise InputError(f"No piece of the sample holds positions={where!r} of its text. Give positions='all'.")
    return texts.take(rows)
