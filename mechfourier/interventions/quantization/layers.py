"""Choosing linear layers by name."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from reprlib import repr as brief

from mechfourier.core.edit import Indices, as_list
from mechfourier.core.errors import InputError
from mechfourier.models.backends import Backend
from mechfourier.models.backends.linear import LinearLayer

Names = str | Iterable[str]
_LONGEST_NAME = 500


def as_names(option: str, given: Names) -> tuple[str, ...]:
    names = as_list(option, given)
    for name in names:
        if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
            raise InputError(
                f"{option}= holds {brief(name)}, but takes module names or whole parts of them, such as "
                "'model.layers.11.mlp.down_proj', 'down_proj' or 'layers.11'."
            )
    return tuple(sorted(set(map(str, names))))


def chosen_layers(
    backend: Backend, *, keep: Sequence[str] = (), only: Sequence[str] | None = None, layers: Indices | None = None
) -> list[LinearLayer]:
    """The linear layers to round. Raises if a name matches none, or if one of them is out of reach."""
    backend.require_unfolded("Simulating quantisation")
    every, blocks = backend.linear_layers(), backend.layers(layers)
    # An ignore list usually names the head too, which is in full precision anyway.
    outside = backend.linear_inputs().keys() - {name for layer in every for name in (layer.name, *layer.input_names)}
    kept = _named("keep", [name for name in keep if name not in {*outside, "lm_head"}], every)
    wanted = {layer.name for layer in every} if only is None else _named("only", only, every)
    chosen = [layer for layer in every if layer.name in wanted - kept and layer.layer in blocks]
    if unreachable := [layer.name for layer in chosen if not layer.products]:
        ends = sorted({".".join(name.split(".")[-2:]) for name in unreachable})
        raise InputError(
            f"{unreachable[0]} holds weights that are no plain linear layer, so they cannot be rounded. "
            f"To round the rest and leave these in full precision, add {brief(ends)} to keep=."
        )
    return chosen


def never_ran(layer: LinearLayer) -> InputError:
    return InputError(
        f"The model computed layer {layer.layer} without calling {layer.name}, so it cannot be rounded. "
        "Turn off use_attn_result, use_attn_in and use_split_qkv_input if they are on, or name it in keep=."
    )


def _named(option: str, patterns: Sequence[str], layers: Sequence[LinearLayer]) -> set[str]:
    """The layers whose name holds a pattern as whole parts, so that "layers.1" does not match "layers.11"."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {
            layer.name for layer in layers if f".{pattern}." in f".{layer.name}." or pattern in layer.input_names
        }
        if not matches:
            nearest = get_close_matches(pattern, [layer.name for layer in layers], n=3, cutoff=0)
            raise InputError(
                f"{option}= holds {pattern!r}, which names no linear layer in this model's blocks. "
                f"The nearest names are {', '.join(nearest)}."
            )
        found |= matches
    return found
