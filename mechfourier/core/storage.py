"""The file format of results: one safetensors file that holds the tensors and a JSON description."""

import json
import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mechfourier.core.errors import InputError

FORMAT = 1
_FORMAT_KEY = "mechfourier_format"
_DESCRIPTION = "result.json"  # A byte tensor, since the header's size is limited.


def write(result: Any, path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    description = json.dumps(_encode(result, tensors), allow_nan=False).encode()
    tensors[_DESCRIPTION] = torch.frombuffer(bytearray(description), dtype=torch.uint8)
    save_file(tensors, path, metadata={_FORMAT_KEY: str(FORMAT)})


def read(path: Path, kinds: dict[str, Callable[..., Any]]) -> Any:
    """Rebuild a result. Only the classes in `kinds` are ever constructed."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            version = int((file.metadata() or {})[_FORMAT_KEY])
            if version > FORMAT:
                raise InputError(f"{path} has format {version}, and this mechfourier reads up to {FORMAT}. Upgrade it.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _decode(json.loads(tensors[_DESCRIPTION].numpy().tobytes()), tensors, kinds)
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved mechfourier result, or is damaged ({error!r}).") from error


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for a value. Whatever JSON lacks becomes an object with one key, which names its type."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if value is pd.NA:
        return None
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": [_encode([key, item], tensors) for key, item in value.items()]}
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).contiguous().clone()
        return {"complex" if value.is_complex() else "tensor": name}
    if isinstance(value, pd.DataFrame):
        return {"table": [[name, str(column.dtype), _column(column, tensors)] for name, column in value.items()]}
    if is_dataclass(value):
        content = {field.name: _encode(getattr(value, field.name), tensors) for field in fields(value)}
        return {"result": [type(value).__name__, content]}
    raise TypeError(f"A result cannot hold {type(value).__name__}.")


def _column(column: pd.Series, tensors: dict[str, Tensor]) -> Any:
    plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "bif"
    return _encode(torch.tensor(column.to_numpy()) if plain else column.tolist(), tensors)


def _decode(value: Any, tensors: dict[str, Tensor], kinds: dict[str, Callable[..., Any]]) -> Any:
    def decode(item: Any) -> Any:
        return _decode(item, tensors, kinds)

    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "float":
            return float(content)
        case "tuple":
            return tuple(decode(content))
        case "dict":
            return dict(decode(content))
        case "tensor":
            return tensors[content]
        case "complex":
            return torch.view_as_complex(tensors[content])
        case "table":
            return pd.DataFrame({name: _series(decode(data), dtype) for name, dtype, data in content})
        case "result":
            name, saved = content
            return kinds[name](**{field: decode(item) for field, item in saved.items()})
    raise KeyError(kind)


def _series(data: Any, dtype: str) -> pd.Series:
    if isinstance(data, Tensor):
        return pd.Series(data.numpy())
    return pd.Series(data, dtype=object).astype(dtype)
