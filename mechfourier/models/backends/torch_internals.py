"""What all backends need of torch's private names: which hooks a module has, and a way around its call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

# Hooks from these modules are how a model is wired, and change nothing.
_WIRING = ("mechfourier.models.hooked", "transformer_lens.model_bridge", "transformers.")
# The only part of a Bridge that wires with TransformerLens hooks. Its other parts add them on a user's behalf.
_BRIDGE_SETUP = "transformer_lens.model_bridge.component_setup"

HookTable = dict[int, Any]


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Give an object another attribute for a while."""
    return all_replaced([(owner, name, value)])


@contextmanager
def all_replaced(stand_ins: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """`replaced` for each (owner, name, value)."""
    # Written to the instance's own dictionary, since a Bridge passes attributes on to the module inside it.
    changes = [(vars(owner), name, value) for owner, name, value in stand_ins]
    before = [(own, name, own[name]) for own, name, _ in changes if name in own]
    try:
        for own, name, value in changes:
            own[name] = value
        yield
    finally:
        for own, name, _ in changes:
            own.pop(name, None)
        for own, name, value in before:
            own[name] = value


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """No dropout, with each module's own mode put back afterwards."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def around_call(module: nn.Module, wrapper: Callable[[Callable[..., Any], Any, Any], Any]) -> AbstractContextManager:
    """Send calls of a module to `wrapper(call, args, kwargs)`. Where it skips `call`, the hooks are skipped too."""
    call = module._call_impl
    return replaced(module, "_call_impl", lambda *args, **kwargs: wrapper(call, args, kwargs))


def is_diverted(module: nn.Module) -> bool:
    """Whether a function of ours stands in for a module's `forward`, or for the one that accelerate calls."""
    return any(_home_of(vars(module).get(name)).startswith("mechfourier.") for name in ("forward", "_old_forward"))


def is_hooked(point: nn.Module) -> bool:
    return bool(point._forward_hooks or point._forward_pre_hooks or point._backward_hooks)


def is_untouched(module: nn.Module) -> bool:
    """Whether calling a module runs its class's `forward`, and nothing else."""
    return not is_hooked(module) and vars(module).keys().isdisjoint(("forward", "_call_impl"))


def modules_under(*roots: nn.Module) -> list[nn.Module]:
    """Every module once. `Module.modules` builds each one's name, which takes twenty times as long in a Bridge."""
    found: dict[nn.Module, None] = {}
    waiting: list[nn.Module | None] = list(roots)
    for module in waiting:
        if module is not None and module not in found:
            found[module] = None
            waiting += module._modules.values()
    return list(found)


def added_hook_ids(modules: Sequence[nn.Module]) -> set[int]:
    """The ids of the forward hooks that are not part of the model's own wiring."""
    return {key for _, key in _added_hooks(modules)}


@contextmanager
def without_added_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    added = list(_added_hooks(modules))
    saved = [(table, dict(table)) for table in {id(table): table for table, _ in added}.values()]
    try:
        for table, key in added:
            del table[key]
        yield
    finally:
        for table, hooks in saved:
            wired_meanwhile = dict(table)
            table.clear()
            table.update(hooks | wired_meanwhile)


def _added_hooks(modules: Sequence[nn.Module]) -> Iterator[tuple[HookTable, int]]:
    """Every forward hook that is not wiring, as (the dictionary that holds it, its id)."""
    tables = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks) if table]
    tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    points = [module for module in modules if module._forward_hooks and isinstance(module, HookPoint)]
    handles = [handle for point in points for handle in point.fwd_hooks]
    wiring = {handle.hook.id for handle in handles if _home_of(getattr(handle, "user_hook", None)) == _BRIDGE_SETUP}
    for table in tables:
        for key, hook in table.items():
            if key not in wiring and not _home_of(hook).startswith(_WIRING):
                yield table, key


def _home_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))
