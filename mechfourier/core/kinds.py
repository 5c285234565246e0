"""Which class a saved result belongs to.

A file names one of our classes by its name alone, so that it may move inside the package. It names a user's class as
`module:name`, so that the two never take each other's place, whatever the user calls theirs.
"""

from dataclasses import MISSING, fields
from typing import Any

from mechfourier.core.errors import InputError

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


def rebuild(name: str, content: dict[str, Any]) -> Any:
    """The result that was saved under this name. Nothing is imported because a file names it."""
    known, short_name = defined(), name.rpartition(":")[2].rpartition(".")[2]
    exact = known.get(name)
    if exact is not None and not is_ours(exact):
        return _build(exact, content)
    # The class has moved, say from a notebook to a module, or the file gives no module.
    namesakes = [kind for kind in known.values() if kind.__name__ == short_name and not is_ours(kind)]
    fitting = [kind for kind in namesakes if not _mismatch(kind, content)]
    if exact is not None and _is_our_work(exact, content, is_contested=bool(fitting)):
        return _build(exact, content)
    if len(fitting) > 1:
        choices = " and ".join(map(saved_name, fitting))
        raise InputError(f"It holds a {name}, which could be any of {choices}. Load it where only one is defined.")
    if not namesakes:
        raise InputError(
            f"It holds a result of the class {name}, which is not defined here. If the class is your own, define or "
            "import it and call mf.load_result again. If it is from a later mechfourier, upgrade."
        )
    return _build((fitting or namesakes)[-1], content)


def _is_our_work(kind: type, content: dict[str, Any], *, is_contested: bool) -> bool:
    """Version 0.1.0 saved users' classes by their name alone too, so there only the content tells whose a file is."""
    if _mismatch(kind, content):
        return False
    has_our_provenance = "versions" in content["provenance"]
    if has_our_provenance and not is_contested:
        return True
    if is_contested and not has_our_provenance:
        return False
    try:
        _build(kind, content).summary()
    except (LookupError, AttributeError, NameError, TypeError, ValueError):
        return False
    return True


def _mismatch(kind: type, content: dict[str, Any]) -> list[str]:
    """The saved fields that the class lacks, and those that it needs but were not saved."""
    declared = {field.name: field for field in fields(kind)}
    needed = [
        name
        for name, field in declared.items()
        if field.init and field.default is MISSING and field.default_factory is MISSING
    ]
    return [name for name in content if name not in declared] + [name for name in needed if name not in content]


def _build(kind: type, content: dict[str, Any]) -> Any:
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
