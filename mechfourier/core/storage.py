"""The file format of results: one safetensors file that holds the tensors and a JSON description."""

import json
import math
from dataclasses import fields
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mechfourier.core import kinds
from mechfourier.core.errors import InputError

FORMAT = 2
_FORMAT_KEY = "mechfourier_format"
_DESCRIPTION = "result.json"  # A byte tensor, since the header's size is limited.

Tensors = dict[str, Tensor]


def write(result: object, path: Path) -> None:
    tensors: Tensors = {}
    description = json.dumps(_encode(result, tensors), allow_nan=False).encode()
    tensors[_DESCRIPTION] = torch.frombuffer(bytearray(description), dtype=torch.uint8)
    save_file(tensors, path, metadata={_FORMAT_KEY: str(FORMAT)})


def read(path: Path) -> Any:
    """Rebuild a result. Only subclasses of `Result` that are already defined are ever constructed."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            version = int((file.metadata() or {})[_FORMAT_KEY])
            if version > FORMAT:
                raise InputError(f"It has format {version}, and this mechfourier reads up to {FORMAT}. Upgrade it.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _decode(json.loads(tensors[_DESCRIPTION].numpy().tobytes()), tensors, version)
    except InputError as error:
        raise InputError(f"Cannot open {path}. {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved mechfourier result, or is damaged ({error!r:.200}).") from error


def _encode(value: Any, tensors: Tensors) -> Any:
    """JSON for a value. Whatever JSON lacks becomes an object with one key, which names its type."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case bool() | int() | float() | str():
            return value
        case list():
            return [_encode(item, tensors) for item in value]
        case tuple():
            return {"tuple": _encode(list(value), tensors)}
        case set():
            return {"set": _encode(list(value), tensors)}
        case range():
            return {"range": [value.start, value.stop, value.step]}
        case dict():
            return {"dict": [_encode([key, item], tensors) for key, item in value.items()]}
        case PurePath():
            return {"path": str(value)}
        case pd.Timestamp():
            return {"time": value.isoformat()}
        case pd.Interval():
            return {"interval": _encode([value.left, value.right, value.closed], tensors)}
        case Tensor() if value.is_complex():
            return {"complex": _keep(torch.view_as_real(value.resolve_conj()), tensors)}
        case Tensor():
            return {"tensor": _keep(value, tensors)}
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"array": _encode(torch.from_numpy(value.copy()), tensors)}
        case pd.Categorical():
            return {"categorical": _encode([value.codes, value.categories.tolist(), value.ordered], tensors)}
        case pd.Series():
            return {"series": _encode([value.name, value.to_frame()], tensors)}
        case pd.DataFrame():
            return _encode_table(value, tensors)
    if kinds.is_registered(type(value)):
        content = {field.name: _encode(getattr(value, field.name), tensors) for field in fields(value)}
        return {"result": [kinds.saved_name(type(value)), content]}
    raise InputError(
        f"A result that holds a {type(value).__name__} cannot be saved. Keep it as numbers, text, lists, "
        "dictionaries, tensors, arrays, tables or other results."
    )


def _keep(tensor: Tensor, tensors: Tensors) -> str:
    name = str(len(tensors))
    tensors[name] = tensor.detach().cpu().contiguous().clone()
    return name


def _encode_table(table: pd.DataFrame, tensors: Tensors) -> dict[str, Any]:
    if table.index.names != [None] or not table.index.equals(pd.RangeIndex(len(table))):
        labels = table.index.to_frame(index=False)
        return {"indexed": _encode([table.reset_index(drop=True), labels, list(table.index.names)], tensors)}
    columns = []
    for name, column in table.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            data = column.array
        elif isinstance(column.dtype, np.dtype) and column.dtype.kind in "bifc":
            data = torch.from_numpy(column.to_numpy().copy())
        else:
            data = column.tolist()
        columns.append([_encode(name, tensors), str(column.dtype), _encode(data, tensors)])
    return {"table": columns}


def _decode(value: Any, tensors: Tensors, version: int) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors, version) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "result":
        name, saved = content
        content = {field: _decode(item, tensors, version) for field, item in dict(saved).items()}
        return kinds.rebuild_format_1(str(name), content) if version == 1 else kinds.rebuild(str(name), content)
    content = _decode(content, tensors, version)
    match kind:
        case "float":
            return float(content)
        case "tuple":
            return tuple(content)
        case "set":
            return set(content)
        case "range":
            return range(*content)
        case "dict":
            return dict(content)
        case "path":
            return Path(content)
        case "time":
            return pd.Timestamp(content)
        case "interval":
            return pd.Interval(*content)
        case "tensor":
            return tensors[content]
        case "complex":
            return torch.view_as_complex(tensors[content])
        case "array":
            return content.numpy()
        case "categorical":
            return pd.Categorical.from_codes(*content)
        case "series":
            name, table = content
            return table.iloc[:, 0].rename(name)
        case "table":
            table = pd.DataFrame({place: _column(data, dtype) for place, (_, dtype, data) in enumerate(content)})
            return table.set_axis(pd.Index([name for name, _, _ in content]), axis="columns")
        case "indexed":
            table, labels, names = content
            return table.set_index([level for _, level in labels.items()]).rename_axis(names)
    raise KeyError(kind)


def _column(data: Tensor | pd.Categorical | list[Any], dtype: str) -> pd.Series:
    if isinstance(data, Tensor):
        return pd.Series(data.numpy())
    if isinstance(data, pd.Categorical):
        return pd.Series(data)
    column = pd.Series(data, dtype=object)
    if dtype == "str":  # Before version 3, pandas would turn a missing value into the text "nan".
        return column.astype(dtype).where(column.notna())
    return column.astype(dtype)
