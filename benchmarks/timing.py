"""Timing one of our analyses against its peers, on a machine whose speed may drift."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

ENOUGH_SECONDS = 2.5
LARGE_GAIN = 1.8
"""Where oneDNN is this many times as fast as torch's default product, the higher goals hold."""

clock = time.perf_counter


@dataclass(frozen=True)
class Peer:
    """Another way to do the same work.

    Attributes:
        run: Does it, and returns its answer: ours, or the start of ours if it does only a `share` of the work.
        goal: The least ratio of its time to ours. `higher_goal` holds where oneDNN gives a large gain.
        answer: Gives the answer to compare with, where `run` does plainer work that is only timed.
    """

    name: str
    run: Callable
    goal: float
    higher_goal: float | None = None
    share: float = 1.0
    answer: Callable | None = None


@dataclass(frozen=True)
class Race:
    """Some work, our way of doing it, which returns its answer, and the share of the peak that it should reach."""

    work: str
    ours: Callable
    peers: Sequence[Peer] = ()
    peak_goal: float | None = None


def timed(function):
    def wait():
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    wait()
    start, result = clock(), function()
    wait()
    return clock() - start, result


def in_turns(*functions):
    """Each function's median time and its answer, over as many rounds as it takes to be steady."""
    rounds = []
    while sum(seconds for turns in rounds for seconds, _ in turns) < ENOUGH_SECONDS * len(functions):
        rounds.append([timed(function) for function in functions])
    return [(statistics.median(seconds for seconds, _ in own), own[0][1]) for own in zip(*rounds, strict=True)]


def product_rates():
    """Operations a second of each fp32 product that torch has here, at its best in five of 2048 x 2048 x 2048."""
    square = torch.randn(2048, 2048, device=torch.accelerator.current_accelerator(check_available=True))
    products = {"default": lambda: square @ square}
    if square.is_cpu and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(square, len(square))
        products["onednn"] = lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")
        products["onednn_packed"] = lambda: torch.ops.mkldnn._linear_pointwise(square, packed, None, "none", [], "")
    return {name: 2 * 2048**3 / min(timed(product)[0] for _ in range(5)) for name, product in products.items()}


@cache
def machine():
    listing = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(.+?)\s*: (.*)", listing.read_text())) if listing.exists() else {}
    name = f"{facts['model name']} (family {facts['cpu family']})" if "cpu family" in facts else platform.processor()
    rates = product_rates()
    return {
        "processor": torch.cuda.get_device_name() if torch.cuda.is_available() else name,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        **{f"{product}_gflops": rate / 1e9 for product, rate in rates.items()},
        "onednn_gain": rates.get("onednn", 0) / rates["default"],
    }


class Arithmetic(TorchDispatchMode):
    """Counts the operations of matrix products. torch's FlopCounterMode would turn the shortcuts off with its hooks."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ == "_linear_pointwise":
            self.operations += 2 * result.numel() * args[0].shape[-1]
        elif formula := flop_registry.get(function.overloadpacket):
            self.operations += formula(*args, **(kwargs or {}), out_val=result)
        return result


def alone(race):
    """Our time. Short work gets a first call that is not counted."""
    seconds, _ = timed(race.ours)
    return seconds if seconds > 2 * ENOUGH_SECONDS else in_turns(race.ours)[0][0]


def rows(race, released_seconds=None):
    """A row for each peer, whose answer has to be ours."""
    with Arithmetic() as done:  # This run warms up too.
        race.ours()
    (seconds, answer), *others = in_turns(race.ours, *(peer.run for peer in race.peers))
    own = {"work": race.work, "ours_s": seconds}
    if released_seconds is not None:
        own["times_the_release"] = released_seconds / seconds
    if race.peak_goal is not None:
        own |= {"share_of_peak": done.operations / seconds / max(product_rates().values()), "peak_goal": race.peak_goal}
    if not race.peers:
        yield own
    for peer, (theirs, wanted) in zip(race.peers, others, strict=True):
        wanted = wanted if peer.answer is None else peer.answer()
        got, wanted = (torch.as_tensor(x).flatten().double().cpu() for x in (answer, wanted))
        difference = float(((got if peer.share == 1 else got[: len(wanted)]) - wanted).norm() / wanted.norm())
        if not difference < 1e-4:
            raise SystemExit(f"{race.work}: our answer and that of {peer.name} differ by {difference:.1e}.")
        goal = peer.higher_goal if peer.higher_goal and machine()["onednn_gain"] >= LARGE_GAIN else peer.goal
        theirs /= peer.share
        yield own | {
            "peer": peer.name,
            "peer_s": theirs,
            "ratio": theirs / seconds,
            "goal": goal,
            "difference": difference,
        }
