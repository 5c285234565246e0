"""Ctrl-C waits while a `with` block is being entered or left, so that no hook is ever half added or half removed.

Python raises KeyboardInterrupt between any two steps, also between a change and the `try` that would undo it. Every
change to a model is made by a context manager, so one rule covers them all.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any, TypeVar

_TRANSITIONS = frozenset({"__enter__", "__exit__", "enter_context", "__del__"})

Returned = TypeVar("Returned")


@contextmanager
def orderly_interrupts() -> Iterator[None]:
    """Keep to that rule for the length of this block. The handler that was in place still gets every signal."""
    usual = signal.getsignal(signal.SIGINT)
    is_needed = callable(usual) and getattr(usual, "func", None) is not _on_interrupt
    if not is_needed or threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    signal.signal(signal.SIGINT, ours := partial(_on_interrupt, usual))
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is ours:
            signal.signal(signal.SIGINT, usual)


def interruptibly(function: Callable[..., Returned], *args: Any, **kwargs: Any) -> Returned:
    """Call a function that may take long, and that Ctrl-C may stop even though a block is being entered."""
    return function(*args, **kwargs)


def _on_interrupt(usual: Any, number: int, frame: FrameType | None) -> None:
    def deliver(running: FrameType, event: str, called: Any) -> None:
        starts = event == "call" and not running.f_code.co_flags & CO_GENERATOR  # One being discarded drops errors.
        is_call = starts or (event == "c_call" and called.__name__ not in _TRANSITIONS)
        has_left = event == "return" and running.f_code.co_name == "__exit__"
        if (is_call and not _in_transition(running)) or (has_left and not _in_transition(running.f_back)):
            sys.setprofile(None)
            usual(number, running)

    if _in_transition(frame):
        sys.setprofile(deliver)  # Python then shows it every call, and so the first moment that is safe.
    else:
        usual(number, frame)


def _in_transition(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not interruptibly.__code__:
        if frame.f_code.co_name in _TRANSITIONS:
            return True
        frame = frame.f_back
    return False
