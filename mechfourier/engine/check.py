"""The one check of the shortcuts: the last row of a real batch is run again on the plain path."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from mechfourier.core.edit import Condition, Rewiring, edits_in
from mechfourier.models.backends import Backend
from mechfourier.models.precision import agree
from mechfourier.models.record import active_changes, without_rewirings

_MOST_CLASSES = 16
_NOISE_MARGIN = 3  # Two independent roundings differ by about 1.4 times what each differs from none.
_PASSED: WeakKeyDictionary[Any, set[Hashable]] = WeakKeyDictionary()


class ShortcutError(Exception):
    """A shortcut gave something other than the plain path does. The runner catches this, and goes on plainly."""


class Check:
    """Remembers which kinds of pass have been held against the plain path.

    A model passes once for each kind. Passes with a user's own function in them are checked again in every run.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._active = backend, active_changes(backend)
        self._in_this_run: set[Hashable] = set()

    def is_due(self, shortcuts: Hashable, condition: Condition) -> bool:
        passed, kind = self._record_of(shortcuts, condition)
        return kind not in passed

    def compare(
        self, shortcuts: Hashable, condition: Condition, fast: Tensor, run_plainly: Callable[[Condition], Tensor]
    ) -> None:
        """Hold the end of what the whole batch gave against what its last row gives alone."""
        plain = run_plainly(condition)
        fast = fast[len(fast) - len(plain) :]
        # A constant added to all logits means nothing, and a large one would hide a real difference.
        is_wide = plain.shape[-1] > _MOST_CLASSES
        if not agree(fast, plain, self._backend.dtype, up_to_constant=is_wide):
            if not any(isinstance(change, Rewiring) for change in (*self._active, *condition)):
                raise ShortcutError
            # Rounding turns a difference in the last bit into a whole step, so each path has a noise of its own.
            with without_rewirings(self._backend):
                noise = (plain - run_plainly(edits_in(condition))).norm()
            if fast.shape != plain.shape or not (fast - plain).norm() <= _NOISE_MARGIN * noise:
                raise ShortcutError
        passed, kind = self._record_of(shortcuts, condition)
        passed.add(kind)

    def _record_of(self, shortcuts: Hashable, condition: Condition) -> tuple[set[Hashable], Hashable]:
        backend, changes = self._backend, [*self._active, *condition]
        sites = frozenset((point.site, edit.positions) for edit in edits_in(changes) for point in edit.points)
        kind = (shortcuts, sites, backend.dtype, backend.device, backend.folded)
        if any(isinstance(change, Rewiring) or change.foreign for change in changes):
            return self._in_this_run, kind
        return _PASSED.setdefault(backend.model, set()), kind
