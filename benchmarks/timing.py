"""Timing one of our analyses against its peers, on a machine whose speed may drift."""

import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


def timed(function):
    def wait():
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    wait()
    start, result = time.perf_counter(), function()
    wait()
    return time.perf_counter() - start, result


def peak_rate():
    """Operations a second in the fastest of 10 large fp32 matrix products."""
    square = torch.randn(2048, 2048, device=torch.accelerator.current_accelerator(check_available=True))
    return 2 * 2048**3 / min(timed(lambda: square @ square)[0] for _ in range(10))


class Arithmetic(TorchDispatchMode):
    """Counts the operations of matrix products. torch's FlopCounterMode would turn the shortcuts off with its hooks."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if formula := flop_registry.get(function.overloadpacket):
            self.operations += formula(*args, **(kwargs or {}), out_val=result)
        return result


def race(work, ours, *peers):
    """A row for each (name, goal, function) of `peers`. Ours runs before and after each, and the two are averaged.

    Every function returns its answer. A peer's may do only a part of the work, and then has a `share`.
    """
    with Arithmetic() as done:  # This run warms up too.
        ours()
    (before, answer), peak_before = timed(ours), peak_rate()
    for name, goal, peer in peers:
        (theirs, wanted), (after, _) = timed(peer), timed(ours)
        peak_after = peak_rate()
        got, wanted = (torch.as_tensor(x).flatten().double().cpu() for x in (answer, wanted))
        difference = float((got - wanted).norm() / wanted.norm())
        if not difference < 1e-4:
            raise SystemExit(f"{work}: our answer and that of {name} differ by {difference:.1e}.")
        seconds, theirs = (before + after) / 2, theirs / getattr(peer, "share", 1)
        yield {
            "work": work,
            "peer": name,
            "ours_s": f"{before:.1f}, {after:.1f}",
            "peer_s": f"{theirs:.1f}",
            "ratio": theirs / seconds,
            "goal": goal,
            "peak_gflops": (peak_before + peak_after) / 2e9,
            "share_of_peak": done.operations / seconds / ((peak_before + peak_after) / 2),
            "difference": difference,
        }
        before, peak_before = after, peak_after
