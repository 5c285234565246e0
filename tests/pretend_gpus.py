"""GPUs for a machine that has none. The arithmetic stays on the CPU, but tensors obey CUDA's rules about devices."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as", "reshape_as", "ctc_loss"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def place_of(tensor):
    # Kept on the storage, so that views and parameters inherit it.
    return getattr(tensor.untyped_storage(), "place", CPU)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _as_device(name):
    device = torch.device(name)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _put(tensor, place):
    if place_of(tensor) != place:
        tensor = tensor.clone()
        tensor.untyped_storage().place = place
    return tensor


class PretendGpus(TorchFunctionMode):
    """Inside it, "cuda:0" and "cuda:1" exist. Mixing devices, or taking a GPU's tensor to NumPy, is an error."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and function.__self__ is Tensor.device and not args[0].is_meta:
            return place_of(args[0])
        if name in ("numpy", "__array__") and place_of(args[0]) != CPU:
            raise TypeError(f"can't convert {place_of(args[0])} device type tensor to numpy")
        if name in ("to", "cpu", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if kwargs.get("device") is not None and (place := _as_device(kwargs["device"])).type != "meta":
            return _put(function(*args, **kwargs | {"device": CPU}), place)
        if name == "grad":  # Each gradient is where its own tensor is.
            pairs = zip(function(*args, **kwargs), _tensors(args[1]), strict=True)
            return tuple(None if gradient is None else _put(gradient, place_of(own)) for gradient, own in pairs)
        place = self._common_place(name, args, kwargs)
        result = function(*args, **kwargs)
        given = [tensor.untyped_storage() for tensor in _tensors((args, kwargs))]
        for tensor in _tensors(result) if place != CPU else ():
            if not any(tensor.untyped_storage() is storage for storage in given):
                tensor.untyped_storage().place = place
        return result

    def _move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name == "cpu":
            place, dtype = CPU, None
        elif args and isinstance(args[0], Tensor):
            place, dtype = place_of(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            place = place_of(tensor) if device is None else _as_device(device)
        if place.type == "meta":
            return tensor.to(place, dtype)
        converted = tensor.to(dtype=dtype or tensor.dtype, copy=copy)
        converted.untyped_storage().place = place_of(tensor)
        return _put(converted, place)

    def _common_place(self, name, args, kwargs):
        tensors = _tensors((args, kwargs))
        if name in _MAY_MIX or name.startswith("new_"):
            return place_of(tensors[0])
        if name in _INDEXING:  # Indices may be on the CPU, and a slice may be assigned from anywhere.
            indices = _tensors(args[1])
            tensors = [args[0], *(index for index in indices if place_of(index) != CPU)]
            tensors += _tensors(args[2:]) if indices else []
        places = {place_of(tensor) for tensor in tensors if tensor.ndim or place_of(tensor) != CPU}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {places}")
        return places.pop() if places else CPU
