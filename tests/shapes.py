"""The run-time check of jaxtyping shapes.

Other annotations are left to mypy: checking them here would hide the package's own messages for bad input.
"""

import inspect
from functools import wraps
from typing import get_args

from jaxtyping import AbstractArray


def _is_shape(hint):
    return any(isinstance(part, type) and issubclass(part, AbstractArray) for part in get_args(hint) or [hint])


def _check(name, value, hint):
    if hasattr(hint, "__origin__") or not _is_shape(hint):
        return
    if not isinstance(value, hint):
        raise TypeError(f"{name} is not {hint}")


def checked(function):
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        _check("the result", result, signature.return_annotation)
        return result

    hints = [signature.return_annotation, *(parameter.annotation for parameter in signature.parameters.values())]
    return wrapper if any(map(_is_shape, hints)) else function
