"""A short name for a value or a function, which differs when they do and is the same in every process."""

import hashlib
import io
from dataclasses import fields, is_dataclass
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

_MOST_ELEMENTS, _MOST_OF_A_WEIGHT = 1 << 20, 1024  # Tensors are sampled, since a function may close over a whole model.


def fingerprint(value: Any) -> str:
    """Eight hexadecimal digits. A function goes by its name if it can be imported, and else by its code and closure."""
    pickled = io.BytesIO()  # It is only hashed, and never loaded.
    _Pickler(pickled).dump(value)
    return hashlib.sha256(pickled.getbuffer()).hexdigest()[:8]


def abridged(values: tuple[Any, ...]) -> str:
    """A list for a label: whole if it is short, and otherwise its length and fingerprint."""
    return str(list(values)) if len(values) <= 16 else f"[{len(values):,} values #{fingerprint(values)}]"


class _Pickler(cloudpickle.Pickler):
    """Leaves out what differs between processes: addresses, the order of sets, and the files of notebooks' cells."""

    def persistent_id(self, value: Any) -> bytearray | None:
        match value:  # Equal texts must count alike whether or not they are one object.
            case str():
                return bytearray(value.encode(errors="backslashreplace"))
            case type():
                return bytearray(value.__qualname__.encode())
            case set() | frozenset():
                return bytearray(" ".join(sorted(map(fingerprint, value))).encode())
        return None

    def reducer_override(self, value: Any) -> Any:
        match value:
            case Tensor():
                return list, (_sample(value, _MOST_ELEMENTS),)
            case nn.Module():
                weights = [_sample(weight, _MOST_OF_A_WEIGHT) for weight in (*value.parameters(), *value.buffers())]
                return list, ([[type(part), part.extra_repr()] for part in value.modules()], weights)
            case CodeType():
                return self.dispatch_table[CodeType](value.replace(co_filename="", co_firstlineno=1, co_linetable=b""))
            case _ if is_dataclass(value):  # Without what it has cached.
                return type(value), (), [getattr(value, field.name) for field in fields(value)]
        if (reduced := super().reducer_override(value)) is not NotImplemented or type(value) in self.dispatch_table:
            return reduced
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # A function that can be imported, or what cannot be pickled, such as a lock.
            reduced = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
        return (type(value), (reduced,)) if isinstance(reduced, str) else reduced


def _sample(tensor: Tensor, most: int) -> list[Any]:
    if tensor.is_meta or tensor.layout != torch.strided:
        return list(tensor.shape)
    sample = tensor.detach().flatten()[:: 1 + tensor.numel() // most].cpu()
    return [*tensor.shape, sample.to(torch.complex128 if sample.is_complex() else torch.float64).numpy().tobytes()]
