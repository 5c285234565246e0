"""A short name for a value or a function, which differs when they do and is the same in every process."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

_DEEPEST = 6
_MOST_ELEMENTS = 1 << 20  # Larger tensors are sampled, since a function may close over a whole model.


def fingerprint(value: Any) -> str:
    """Eight hexadecimal digits. A function's cover its code, its defaults and the values that it refers to."""
    digest = hashlib.sha256()
    for part in _parts(value, _DEEPEST):
        digest.update(part if isinstance(part, bytes) else part.encode(errors="backslashreplace"))
    return digest.hexdigest()[:8]


def _parts(value: Any, depth: int) -> Iterator[str | bytes]:
    yield type(value).__name__
    if value is None or isinstance(value, Number | str | bytes | range | slice | np.generic | PurePath | torch.dtype):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield f"{value.shape} {value.dtype}"
        yield repr(value.tolist()) if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, Tensor):
        yield from _tensor_parts(value)
    elif hasattr(type(value), "__array_interface__") or isinstance(value, pd.DataFrame | pd.Series):  # Images too.
        yield from _parts(np.asarray(value), depth)
    elif isinstance(value, nn.Module):
        yield from (type(module).__name__ + module.extra_repr() for module in value.modules())
        for weight in (*value.parameters(), *value.buffers()):
            yield from _tensor_parts(weight, most=1024)
    elif depth:
        for inner in _contents(value):
            yield from _parts(inner, depth - 1)


def _tensor_parts(tensor: Tensor, most: int = _MOST_ELEMENTS) -> Iterator[str | bytes]:
    yield str(list(tensor.shape))
    if not tensor.is_meta and tensor.layout == torch.strided:
        sample = tensor.detach().flatten()[:: 1 + tensor.numel() // most].cpu()
        yield sample.to(torch.complex128 if sample.is_complex() else torch.float64).numpy().tobytes()


def _contents(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        names = _names_in(value.__code__)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        # Another module's function goes by its name, or this would read through a whole library.
        used = [
            x.__name__ if isinstance(x, FunctionType) and x.__globals__ is not value.__globals__ else x for x in used
        ]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_closed_over(value), *used]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "__name__"):  # A module, a class or a built-in function.
        return [str(value.__name__)]
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return list(getattr(value, "__dict__", {}).values())


def _names_in(code: CodeType) -> list[str]:
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner)]
    return [*code.co_names, *nested]


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
