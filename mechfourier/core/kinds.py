"""Which class a saved result belongs to.

A file names one of our classes by its name alone, so that it may move inside the package. It names a user's class as
`module:name`, so that the two never take each other's place, whatever the user calls theirs.
"""

from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any

from mechfourier.core.changes import Saved
from mechfourier.core.errors import InputError
from mechfourier.core.migration import from_format_1

_DEFINED: list[type] = []
"""Every class of result, oldest first. A notebook's cell that is run twice defines its class twice."""


def register(kind: type) -> None:
    _DEFINED.append(kind)


def is_registered(kind: type) -> bool:
    return kind in _DEFINED


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("mechfourier.")


def saved_name(kind: type) -> str:
    return kind.__name__ if is_ours(kind) else f"{kind.__module__}:{kind.__qualname__}"


def defined() -> dict[str, type]:
    """The latest definition of each class, by the name under which it is saved."""
    return {saved_name(kind): kind for kind in _DEFINED}


def rebuild(name: str, content: Saved) -> Any:
    """The result that was saved under this name. Nothing is imported because a file names it."""
    return _build(defined().get(name) or _namesake(name, content), content)


def rebuild_format_1(name: str, content: Saved) -> Any:
    """Format 1 may name a user's class as it does ours, so there only the content tells whose a file is."""
    if ":" in name:
        return rebuild(name, content)
    is_contested = any(not _mismatch(kind, content) for kind in _namesakes(name))
    has_our_provenance = "versions" in content["provenance"]
    if has_our_provenance and not _namesakes(name):
        return rebuild(name, from_format_1(name, content))
    if has_our_provenance or not is_contested:
        with suppress(LookupError, AttributeError, NameError, TypeError, ValueError):
            ours = _build(defined()[name], from_format_1(name, content))
            if is_contested or not has_our_provenance:
                ours.summary()
            return ours
    return _build(_namesake(name, content), content)


def _namesakes(name: str) -> list[type]:
    short_name = name.rpartition(":")[2].rpartition(".")[2]
    return [kind for kind in defined().values() if kind.__name__ == short_name and not is_ours(kind)]


def _namesake(name: str, content: Saved) -> type:
    """The user's class of this name, which has moved, say from a notebook to a module."""
    if not (namesakes := _namesakes(name)):
        raise InputError(
            f"It holds a result of the class {name}, which is not defined here. If the class is your own, define or "
            "import it and call mf.load_result again. If it is from a later mechfourier, upgrade."
        )
    fitting = [kind for kind in namesakes if not _mismatch(kind, content)]
    if len(fitting) > 1:
        choices = " and ".join(map(saved_name, fitting))
        raise InputError(f"It holds a {name}, which could be any of {choices}. Load it where only one is defined.")
    return (fitting or namesakes)[-1]


def _mismatch(kind: type, content: Saved) -> list[str]:
    """The saved fields that the class lacks, and those that it needs but were not saved."""
    declared = {field.name: field for field in fields(kind)}
    needed = [
        name
        for name, field in declared.items()
        if field.init and field.default is MISSING and field.default_factory is MISSING
    ]
    return [name for name in content if name not in declared] + [name for name in needed if name not in content]


def _build(kind: type, content: Saved) -> Any:
    if differing := _mismatch(kind, content):
        raise InputError(
            f"It differs from the class {kind.__module__}.{kind.__qualname__} in the fields {differing}. "
            "Define the class as it was when the file was saved, and give any new field a default."
        )
    arguments = {field.name for field in fields(kind) if field.init}
    result = kind(**{name: value for name, value in content.items() if name in arguments})
    for name in content.keys() - arguments:
        object.__setattr__(result, name, content[name])
    return result
