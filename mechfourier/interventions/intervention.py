"""`mf.Intervention`: a function of hidden vectors, and where to apply it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import (
    NORM_SITES,
    SITES,
    UNIT_SITES,
    Change,
    Edit,
    Indices,
    Point,
    Positions,
    Sites,
    as_indices,
    as_positions,
    as_sites,
    check_below,
)
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import abridged, fingerprint
from mechfourier.data.problems import Problems
from mechfourier.data.tokenizing import pad
from mechfourier.engine.answers import ProblemSet
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.models.backends import Backend, Parts, backend_of
from mechfourier.models.backends.base import Hook
from mechfourier.models.calls import CallLayouts
from mechfourier.models.editing import apply_edit, check_same_shape
from mechfourier.models.layout import Known, Layout

MODULES = ("attn", "mlp")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Intervention:
    """A function of hidden vectors, and where in a model to apply it. It is a frozen value, bound to no model.

    Args:
        function: Takes `[..., width]` and returns a new tensor of that shape. It must treat each vector by itself,
            because batches may be reordered and packed. For anything else, write an ordinary hook.
        sites: One or several of "attn" and "mlp" (what those modules write), "resid" (the residual after a block),
            "embed" (the residual before the first), "head" (each head's output before the output matrix, as
            `[..., head, d_head]`), "neuron" (the MLP's hidden activations), and the norms' outputs "ln1", "ln2",
            "ln_final" and "embed_ln".
        layers: The layers to act in. By default, all.
        positions: "last", "all", "a" or "b" (an operand's last token), the name of one of the problems' spans, or
            indices among each row's real tokens, of which negative ones count from its end. A list of lists gives each
            row indices of its own. "last" includes the tokens generated after the prompt.
        units: At the site "head" or "neuron", the ones that the function is given. By default, all.
    """

    sites: tuple[str, ...]
    layers: tuple[int, ...] | None
    positions: Positions
    units: tuple[int, ...] | None

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        *,
        sites: Sites = MODULES,
        layers: Indices | None = None,
        positions: str | Indices = "last",
        units: Indices | None = None,
    ) -> None:
        _check_function(function)
        self._set(_function=function)
        self._place(as_sites(sites, SITES), layers, positions, units)

    def hooks(
        self, model: Any, *, attention_mask: Tensor | None = None, problems: Problems | None = None
    ) -> list[Hook]:
        """Ordinary TransformerLens hooks, for `run_with_hooks` or `model.hooks`.

        They see one pass at a time. To generate text, use `mf.patched`.

        Args:
            model: The model that they will run on.
            attention_mask: The mask of the batch that they will run on. By default, that of each call, or else the
                padding tokens at the ends of its rows.
            problems: The problems that the batch holds, as `problems.encode(model)` lays them out. They say where the
                positions "a" and "b" and any spans are.
        """
        backend = backend_of(model)
        edit = self._bind_for_calls(backend)
        if not isinstance(edit, Edit):
            raise InputError(f"{self!r} changes the model's own layers, which no hook can. Use mf.patched.")
        layout = None if edit.everywhere else _layout_of(backend, attention_mask, problems, edit.numbers)
        layout_for = CallLayouts(backend, layout)

        def edited(point: Point, x: Tensor, hook: Any = None) -> Tensor:
            return apply_edit(edit, point, layout_for, x)

        return [backend.exported(point, partial(edited, point)) for point in edit.points]

    def __repr__(self) -> str:
        where = [" and ".join(self.sites) or "the usual norms"]
        where.append("all layers" if self.layers is None else f"layers {list(self.layers)}")
        if self.units is not None:
            where.append(f"units {abridged(self.units)}")
        return f"<{self.describe()} at {', '.join(where)}, positions {self.positions}>"

    def __eq__(self, other: object) -> bool:
        same_function = vars(self).get("_function") == getattr(other, "_function", None)
        return type(self) is type(other) and same_function and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash((type(self), self.sites, self.layers, self.positions, self.units))

    # What a kind of intervention overrides.

    def describe(self) -> str:
        """What it does, in words that differ whenever its effect can."""
        function = vars(self)["_function"]
        return f"{getattr(function, '__name__', type(function).__name__)} #{fingerprint(function)}"

    def _points(self, backend: Parts) -> tuple[Point, ...]:
        return backend.points(present(backend, self.sites), self.layers)

    def bind(self, backend: Backend) -> Change:
        """The change that it makes to one model: an `Edit`, whose `function(vectors, point)` may use the weights.

        Args:
            backend: The model's `Parts`.
        """
        function = vars(self)["_function"]
        return self._edit(backend, lambda x, _point: function(x), foreign=True)

    def controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        """What could otherwise explain its effect: for each kind of control, `draws.count` changes.

        Args:
            backend: The model's `Parts`.
            bound: What `bind` returned.
            draws: The randomness to draw from.
        """
        if self.units is None:
            return {"push": draws.pushes(bound)}
        others = draws.units(backend, dict.fromkeys(bound.points, self.units), alike=True)
        return {"units": [moved(bound, units) for units in others]}

    # What they share.

    def _bind_for_calls(self, backend: Backend) -> Change:
        """Bound for the user's own calls too, beside which no source can be run."""
        change = self.bind(backend)
        if isinstance(change, Edit) and change.source is not None:
            change.source.keep(change)
        return change

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def _place(
        self, sites: tuple[str, ...], layers: Indices | None, positions: str | Indices, units: Indices | None = None
    ) -> None:
        chosen = None if units is None else as_indices("units", units)
        if chosen is not None and (not chosen or len(sites) != 1 or sites[0] not in UNIT_SITES):
            raise InputError("units= lists some heads or some neurons, so it needs sites='head' or sites='neuron'.")
        layers = None if layers is None else as_indices("layers", layers)
        self._set(sites=sites, layers=layers, positions=as_positions(positions), units=chosen)

    def _checked_points(self, backend: Parts) -> tuple[Point, ...]:
        points = self._points(backend)
        for point in points:
            if point.site in NORM_SITES:
                backend.require_unfolded("Editing a norm's output")
            backend.tap(point)
            if self.units is not None:
                check_below("units", self.units, backend.units(point))
        return points

    def _edit(self, backend: Parts, function: Callable[..., Tensor], **options: Any) -> Edit:
        points, label = self._checked_points(backend), repr(self)
        if self.units is not None:
            function = OnUnits(function, dict.fromkeys(points, self.units), label)
        return Edit(points, function, self.positions, label, **options)


@dataclass(frozen=True)
class OnUnits:
    """An edit's function that reaches only some heads or neurons at each point."""

    function: Callable[..., Tensor]
    units: Mapping[Point, tuple[int, ...]]
    label: str = ""

    def __call__(self, x: Tensor, point: Point, *more: Any) -> Tensor:
        axis, index = unit_axis(point), unit_index(self.units[point], x.device)
        chosen = x.index_select(axis, index)
        new = self.function(chosen, point, *more)
        check_same_shape(self.label, new, chosen)
        return x.index_copy(axis, index, new.to(x.dtype))


@lru_cache(maxsize=1024)
def unit_index(units: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # So that the same index can be used under autograd.
        return torch.tensor(units, device=device)


def unit_axis(point: Point) -> int:
    return -2 if point.site == "head" else -1


def moved(edit: Edit, units: Mapping[Point, tuple[int, ...]]) -> Edit:
    """An edit of some units, made to these others."""
    return replace(edit, points=tuple(units), function=replace(edit.function, units=units))  # type: ignore[type-var]


def kept_data(name: str, data: Any) -> Any:
    """Data that an intervention holds on to, and may run many times."""
    if isinstance(data, Mapping) or hasattr(data, "cache_dict"):
        raise InputError(f"{name}= takes problems, texts or images to run the model on, not {type(data).__name__}.")
    return list(data) if isinstance(data, list | Iterator) else data


def data_label(data: Any) -> str:
    """Problems that read alike still differ if their operands or spans do."""
    return fingerprint([data, data.operands, vars(data)["_spans"]] if isinstance(data, Problems) else data)


def _check_function(function: Any) -> None:
    if not callable(function):
        raise InputError(f"An Intervention takes a function of tensors, not {type(function).__name__}.")
    try:
        with suppress(ValueError):  # Built-in functions have no signature.
            inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise InputError(
            f"An Intervention's function is given the tensor alone, which this one cannot take: {error}. "
            "A hook of (activation, hook) goes straight to mf.patched or mf.sweep, as a (name, function) pair."
        ) from None


def _layout_of(backend: Backend, mask: Tensor | None, problems: Problems | None, numbers: Any) -> Layout | None:
    if problems is None:
        return None if mask is None else Layout.of_mask(mask)
    prompts = ProblemSet(backend, problems, numbers)
    known = Known(lambda position: [prompts.indices_of(position, row) for row in range(len(prompts))])
    layout = Layout.of_mask(pad(prompts.rows, 0)[1] if mask is None else mask, known=known)
    if len(layout.length) != len(prompts):
        raise InputError(
            f"The attention mask has {len(layout.length):,} rows, but there are {len(prompts):,} problems."
        )
    return replace(
        layout, length=layout.length.minimum(torch.tensor([[len(row)] for row in prompts.as_written().rows]))
    )


def present(backend: Parts, sites: tuple[str, ...]) -> tuple[str, ...]:
    """The usual sites stand for every module, which in a model with attention only is just that."""
    return backend.writers() if sites == MODULES else sites
