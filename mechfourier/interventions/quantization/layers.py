"""Choosing linear layers by name."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from reprlib import repr as brief
from typing import TypeVar

from mechfourier.core.edit import as_list
from mechfourier.core.errors import InputError
from mechfourier.models.backends.linear import LinearLayer

Names = str | Iterable[str]
Value = TypeVar("Value")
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


def named(option: str, pattern: str, layers: Sequence[LinearLayer]) -> list[str]:
    """The layers whose name holds a pattern as whole parts, so that "layers.1" does not match "layers.11"."""
    matches = [layer.name for layer in layers if f".{pattern}." in f".{layer.name}." or pattern in layer.input_names]
    if not matches:
        nearest = get_close_matches(pattern, [layer.name for layer in layers], n=3, cutoff=0)
        raise InputError(
            f"{option}= holds {pattern!r}, which names no layer of this model that can be rounded. "
            f"The nearest names are {', '.join(nearest)}."
        )
    return matches


def by_layer(option: str, values: Mapping[str, Value], layers: Sequence[LinearLayer]) -> dict[str, Value]:
    """Each named layer's value. Of several patterns, the one that matches fewest layers wins, and then the last."""
    matches = [(named(option, pattern, layers), value) for pattern, value in values.items()]
    return {name: value for names, value in sorted(matches, key=lambda own: -len(own[0])) for name in names}


def require_reach(layers: Sequence[LinearLayer]) -> None:
    if unreachable := [layer.name for layer in layers if not layer.products]:
        ends = sorted({".".join(name.split(".")[-2:]) for name in unreachable})
        raise InputError(
            f"{unreachable[0]} holds weights that are no plain linear layer, so they cannot be rounded. "
            f"To round the rest and leave these in full precision, add {brief(ends)} to keep=."
        )


def never_ran(name: str) -> InputError:
    return InputError(
        f"The model ran without calling {name}, so that cannot be rounded. "
        "Turn off use_attn_result, use_attn_in and use_split_qkv_input if they are on, or name it in keep=."
    )
