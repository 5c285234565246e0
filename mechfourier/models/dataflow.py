"""One run of a model, which notes of every tensor which modules' outputs it is a sum of."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

Terms = dict[str, float]
"""Modules' paths, each with the factor of its output. It is empty for a tensor that is no such sum."""
STREAM = ""
"""Among the terms, what the running block was given."""
_SAME_VALUES = {"to", "type", "type_as", "float", "contiguous", "clone", "view", "view_as", "reshape", "dropout"}
_ROWS = 12


@dataclass(frozen=True)
class Call:
    """What a module was given and what it returned: the last few vectors, and what they are a sum of.

    Attributes:
        patterns: The last query's row of each attention pattern that it returned, by its place in the tuple.
        order: How many calls ended before it.
    """

    module: nn.Module
    input: Tensor
    output: Tensor
    reads: Terms
    terms: Terms
    patterns: dict[int, Float[Tensor, "head key"]]
    order: int


class Dataflow(TorchFunctionMode):
    """It follows the operations and not the values, so rounding, zeros and massive values cannot mislead it.

    Attributes:
        calls: By path from the base model.
        blocks_stand_alone: No block uses what an earlier one made, or an argument that is not laid out by example.
    """

    def __init__(self, model: PreTrainedModel, blocks: str, trial_input: Tensor) -> None:
        super().__init__()
        self.calls: dict[str, Call] = {}
        self.blocks_stand_alone = True
        self._terms, self._makers, self._given = WeakIdKeyDictionary(), WeakIdKeyDictionary(), dict[str, Any]()
        self._blocks, self._running = blocks, ""
        with ExitStack() as stack, torch.no_grad():
            for path, module in list(model.base_model.named_modules())[1:]:
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._leave, path)))
            with self:
                model(**{model.main_input_name: trial_input})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._running and any(self._makers.get(x, self._running) != self._running for x in _tensors(args)):
            self.blocks_stand_alone = False
        if isinstance(result, Tensor) and (func.__name__.endswith("_") or not any(result is x for x in args)):
            self._terms[result] = self._after(func.__name__.strip("_"), args)
            if self._running:
                self._makers[result] = self._running
        return result

    def _after(self, operation: str, args: Any) -> Terms:
        sums = [self._terms.get(x, {}) for x in _tensors(args)]
        if operation in _SAME_VALUES:
            return sums[0]
        if operation == "add" and len(sums) == 2 and all(sums):
            return {path: sums[0].get(path, 0) + sums[1].get(path, 0) for path in sums[0] | sums[1]}
        if operation == "mul" and any(sums) and (numbers := [x for x in args if torch.as_tensor(x).numel() == 1]):
            return {path: factor * float(numbers[0]) for path, factor in max(sums, key=len).items()}
        return {}

    def _enter(self, path: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        x, *others = _tensors([args, kwargs]) or [torch.zeros(0)]
        self._given[path] = self._terms.get(x, {}), _last_rows(x)
        if path.rpartition(".")[0] == self._blocks:
            self._terms[x], self._makers[x], self._running = {STREAM: 1.0}, path, path
            self.blocks_stand_alone &= all(len(own) == 1 for own in others if own.ndim > 1)

    def _leave(self, path: str, module: nn.Module, _args: Any, returned: Any) -> None:
        x = next(iter(_tensors(returned)), torch.zeros(0))
        terms, (reads, given) = self._terms.get(x, {}), self._given.pop(path)
        places = enumerate(returned if isinstance(returned, tuple) else ())
        patterns = {place: _last_rows(own[0, :, -1], None) for place, own in places if place and _is_pattern(own)}
        self.calls[path] = Call(module, given, _last_rows(x), reads, terms, patterns, len(self.calls))
        # What a module only hands on keeps its terms. It is itself the term of a sum of its own parts.
        is_own_sum = all(term.startswith(f"{path}.") for term in terms) and list(terms.values()) != [1]
        if path == self._running:
            self._terms[x], self._running = {path: 1.0}, ""
        elif is_own_sum:
            self._terms[x] = {path: 1.0}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [x for item in value for x in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _last_rows(x: Tensor, count: int | None = _ROWS) -> Tensor:
    return torch.atleast_2d(x).flatten(0, -2)[-(count or 0) :].to("cpu", torch.float64, copy=True)


def _is_pattern(x: Any) -> bool:
    is_square = isinstance(x, Tensor) and x.ndim == 4 and x.shape[2] == x.shape[3]
    return is_square and not (x.min() < 0 or x.sum(-1).max() > 1.05)
