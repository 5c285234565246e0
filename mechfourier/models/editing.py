"""Making an edit at its positions of one activation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Edit, Owners, Point
from mechfourier.core.errors import InputError
from mechfourier.models.layout import Layout


def unpadded(x: Tensor) -> Layout:
    return Layout.of_mask(torch.ones(x.shape[:2]))


def apply_edit(edit: Edit, point: Point, layout_for: Callable[[Tensor], Layout], x: Tensor) -> Tensor:
    """The activation `x`, `[batch, pos, ...]`, with the edit made at its positions."""
    if edit.everywhere:
        return _changed(edit, point, x)
    layout, positions, width = layout_for(x), edit.positions, x.shape[1]
    if edit.source is not None:
        layout = edit.source.aligned(layout)
    size, columns = layout.index.shape
    if layout.example is not None and len(x) > size:  # Several conditions, stacked along the batch.
        return torch.cat([apply_edit(edit, point, layout_for, copy) for copy in x.split(size)])
    if len(x) != size or width > columns:  # Earlier columns may be in a key-value cache.
        raise InputError(f"The attention mask covers {[size, columns]}, but the batch is {list(x.shape[:2])}.")
    chosen = layout.once(
        (positions, width, x.device),
        lambda: (layout.slots(positions)[:, -width:] >= 0).nonzero().to(x.device).unbind(1),
    )
    if not len(chosen[0]):  # A shared prefix has no last position, and many functions refuse an empty tensor.
        return x
    more: tuple[Owners, ...] = ()
    if edit.by_example:
        more = (layout.owners(positions, width),)
        _check_owners(edit, layout, more[0])
    if len(chosen[0]) < size * width:
        return x.index_put(chosen, _changed(edit, point, x[chosen], *more))
    vectors = x.flatten(0, 1)
    return _changed(edit, point, vectors.clone() if edit.foreign else vectors, *more).reshape(x.shape)


def _changed(edit: Edit, point: Point, vectors: Tensor, *more: Owners) -> Tensor:
    new = edit.function(vectors, point, *more)
    check_same_shape(edit.label, new, vectors)
    return new.to(vectors.dtype)


def check_same_shape(label: str, new: Any, given: Tensor) -> None:
    if not isinstance(new, Tensor) or new.shape != given.shape:
        raise InputError(f"{label} must return a tensor of the shape that it is given, {list(given.shape)}.")


def _check_owners(edit: Edit, layout: Layout, owners: Owners) -> None:
    if layout.example is None:
        check_examples(edit, len(layout.index))
    elif edit.examples is not None and owners.examples.max() >= edit.examples:  # An exported hook, on too many rows.
        check_examples(edit, int(owners.examples.max()) + 1)


def check_examples(edit: Edit, count: int) -> None:
    if (wanted := edit.examples if edit.source is None else len(edit.source)) not in (None, count):
        raise InputError(f"{edit.label} gives each of {wanted:,} rows its own state, but there are {count:,}.")
