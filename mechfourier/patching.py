"""Interventions, and `patched`, which applies them together with ordinary hooks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Edit, Indices, Point, Positions, as_indices
from mechfourier.core.errors import InputError, check_choice
from mechfourier.models.anatomy import NORM_SITES, Anatomy
from mechfourier.models.hooks import RunningBatch, apply_edit, attached, record_of, watching_masks
from mechfourier.models.layout import Layout

STREAM_SITES = ("attn", "mlp", "resid")

Sites = str | Iterable[str]
Hook = tuple[Any, Callable[..., Any]]


class Intervention:
    """A function of hidden vectors, and where in a model to apply it.

    Args:
        function: Takes `[..., d_model]` and returns a new tensor of that shape. It must treat each vector by itself,
            because batches may be reordered and packed. For anything else, write an ordinary hook.
        sites: One or several of "attn", "mlp" and "resid", or of the norms' outputs: "ln1", "ln2", "ln_final" and
            "embed_ln".
        layers: By default, all.
        positions: "last", "all", or indices among each row's real tokens. Negative ones count from its end.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        *,
        sites: Sites = ("attn", "mlp"),
        layers: Indices | None = None,
        positions: str | Indices = "last",
    ) -> None:
        if not callable(function):
            raise InputError(f"An Intervention takes a function of tensors, not {type(function).__name__}.")
        self._function = function
        self._place(getattr(function, "__name__", "intervention"), sites, layers, positions)

    def _place(
        self,
        label: str,
        sites: Sites | None,
        layers: Indices | None,
        positions: str | Indices,
        allowed: tuple[str, ...] = STREAM_SITES + NORM_SITES,
    ) -> None:
        self._label = label
        self.sites = () if sites is None else as_sites(sites, allowed)
        self.layers = None if layers is None else as_indices("layers", layers)
        self.positions = _as_positions(positions)

    def _bind(self, anatomy: Anatomy) -> Edit:
        """Check the intervention against a model, and build what it needs from the model's weights."""
        return self._edit(anatomy, lambda x, _point: self._function(x))

    def _points(self, anatomy: Anatomy) -> tuple[Point, ...]:
        return anatomy.points(self.sites, self.layers)

    def _edit(self, anatomy: Anatomy, function: Callable[[Tensor, Point], Tensor], numbers: Any = None) -> Edit:
        points = self._points(anatomy)
        for site in {point.site for point in points} & set(NORM_SITES):
            anatomy.require_unfolded("Editing a norm's output")
            if site not in anatomy.norm_sites():
                raise InputError(f"{anatomy.name} has no {site!r}. Its norms are {', '.join(anatomy.norm_sites())}.")
        return Edit(points, function, self.positions, repr(self), numbers)

    def hooks(self, model: Any, *, attention_mask: Tensor | None = None) -> list[Hook]:
        """Ordinary TransformerLens hooks, for `run_with_hooks` or `model.hooks`.

        Args:
            model: The model that they will run on.
            attention_mask: The mask of the batch that they will run on. Without it, no row may be padded.
        """
        anatomy = Anatomy(model)
        edit = self._bind(anatomy)
        layout = None if attention_mask is None or edit.positions == "all" else Layout.of_mask(attention_mask)
        return [_as_hook(anatomy, edit, point, layout) for point in edit.points]

    def __repr__(self) -> str:
        layers = "all layers" if self.layers is None else f"layers {list(self.layers)}"
        return (
            f"<{self._label} at {' and '.join(self.sites) or 'the usual norms'}, {layers}, positions {self.positions}>"
        )


def as_sites(sites: Sites, allowed: tuple[str, ...] = STREAM_SITES) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]))
    for site in chosen or [()]:
        check_choice("sites", site, allowed)
    return chosen


def _as_positions(positions: str | Indices) -> Positions:
    if isinstance(positions, str):
        check_choice("positions", positions, ("last", "all"))
        return "last" if positions == "last" else "all"
    if indices := as_indices("positions", positions, negative=True):
        return indices
    raise InputError("positions= is empty. Give 'last', 'all', or some indices.")


def _as_hook(anatomy: Anatomy, edit: Edit, point: Point, layout: Layout | None) -> Hook:
    def edited(x: Tensor, hook: Any = None) -> Tensor:
        return apply_edit(edit, point, x, lambda: layout)

    if anatomy.plain is not None or point.site not in NORM_SITES:
        anatomy.tap(point)
        return anatomy.hook_name(point), edited

    # A HookedTransformer has a hook point only before the gain and bias, so work back from the wanted output.
    gain, bias = anatomy.norm_weights(point)

    def before_gain(x: Tensor, hook: Any = None) -> Tensor:
        output = x * gain.to(x) + bias.to(x)
        change = edited(output) - output
        if bool(change[..., gain == 0].any()):
            raise InputError(f"{hook.name} cannot undo a bias whose gain is zero. Use mf.patched for this model.")
        return x + change / torch.where(gain == 0, 1, gain).to(x)

    return ("" if point.layer is None else f"blocks.{point.layer}.") + f"{point.site}.hook_normalized", before_gain


@contextmanager
def patched(model: Any, *interventions: Intervention | Hook | list[Any]) -> Iterator[Any]:
    """Apply interventions and plain `(name, function)` hooks, in order, for the length of a `with` block.

    Blocks nest, and are undone whatever happens inside. They reach mechfourier's analyses and your own calls of the
    model alike, and "last" is each row's last real token in both.
    """
    anatomy = Anatomy(model)
    items = [item for given in interventions for item in (given if isinstance(given, list) else [given])]
    steps = [item._bind(anatomy) if isinstance(item, Intervention) else _checked(model, item) for item in items]
    with ExitStack() as stack:
        if any(isinstance(step, Edit) and step.positions != "all" for step in steps):
            stack.enter_context(watching_masks(anatomy))
        for step in steps:
            stack.enter_context(attached(anatomy, [step]) if isinstance(step, Edit) else model.hooks(fwd_hooks=[step]))
        yield model


def _checked(model: Any, hook: Any) -> Hook:
    if not (isinstance(hook, tuple) and len(hook) == 2 and callable(hook[1])):
        raise InputError(
            f"patched takes interventions, such as mf.low_pass(), and (hook name, function) pairs, but got {hook!r}."
        )
    name = hook[0]
    if not (any(map(name, model.hook_dict)) if callable(name) else name in model.hook_dict or name in model.mod_dict):
        raise InputError(f"No hook point of this model matches {name!r}. model.hook_dict lists them.")
    return hook


def current_batch(model: Any) -> RunningBatch:
    """From inside your own hook: the `rows` and the `attention_mask` of the batch that an analysis is running."""
    if (batch := record_of(model).batch) is None:
        raise InputError("No mechfourier analysis is running a batch on this model. Call this from inside a hook.")
    return batch
