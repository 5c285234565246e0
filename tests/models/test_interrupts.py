"""A real Ctrl-C, wherever it lands, is raised once and leaves the model as it was."""

import inspect
import signal
import sys
import threading

import pytest
import torch

import mechfourier as mf
from mechfourier.models.backends import backend_of
from mechfourier.models.record import record_of
from tests import tiny


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """A job that a shell starts in the background ignores SIGINT."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def state_of(model):
    """Every hook, every attribute that stands in for a method, every mode, and what mechfourier has on record."""
    modules = [
        (
            [*module._forward_hooks, *module._forward_pre_hooks],
            len(vars(module).get("fwd_hooks", ())),
            vars(module).keys() & {"forward", "_call_impl", "generate", "to_tokens", "run_with_cache"},
            module.training,
        )
        for module in backend_of(model).modules
    ]
    record = record_of(model)
    ours = list(record.changes), set(record.hook_ids), record.running, record.open_blocks, record.lock._is_owned()
    return modules, ours, torch.is_grad_enabled(), signal.getsignal(signal.SIGINT)


def interrupt_at_call(number, work):
    """Send SIGINT as the nth Python function starts, which is where Python looks for one. Returns the calls made."""
    calls, tracer = 0, sys.gettrace()

    def count(frame, event, _):
        nonlocal calls
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Python does not look when it closes one.
            return
        calls += 1
        if calls == number:
            signal.raise_signal(signal.SIGINT)

    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(tracer)
    return calls


def small_model():
    plain, tokenizer = tiny.plain("gpt2", num_hidden_layers=2)
    return mf.load(plain, tokenizer=tokenizer).train()


def in_a_block(model):
    with mf.patched(model, mf.Intervention(torch.zeros_like, layers=1), ("blocks.1.hook_mlp_out", lambda x, hook: x)):
        pass


def in_a_sweep(model):
    conditions = {layer: mf.Intervention(torch.zeros_like, layers=layer, positions=1) for layer in (0, 1)}
    mf.sweep(model, tiny.texts(1), conditions, controls=0, max_tokens=8, sample=1)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("work", "signals"), [(in_a_block, 150), (in_a_sweep, 40)])
def test_a_signal_at_any_moment_leaves_the_model_as_it_was(work, signals):
    model = small_model()
    work(model)
    before, raised = state_of(model), []
    calls = interrupt_at_call(0, lambda: work(model))
    moments = range(1, calls, max(1, calls // signals))
    for number in moments:
        try:
            interrupt_at_call(number, lambda: work(model))
        except KeyboardInterrupt as error:
            raised.append(error)  # As in a notebook, its frames live on, and so no finaliser tidies up.
        assert state_of(model) == before, f"after a signal at call {number} of {calls}"
    assert len(raised) >= len(moments) - 2  # Python itself drops one that lands in a finaliser.


def test_a_signal_is_not_put_off_in_the_block_or_in_the_work_that_opens_it(monkeypatch):
    model, steps = tiny.loaded("gpt2"), []

    def stop(*_, **__):
        signal.raise_signal(signal.SIGINT)
        steps.append("went on")

    with pytest.raises(KeyboardInterrupt), mf.patched(model, mf.zero_dims(3)):
        stop()
    monkeypatch.setattr(type(mf.zero_dims(3)), "bind", stop)  # Where a patch runs its source.
    with pytest.raises(KeyboardInterrupt), mf.patched(model, mf.zero_dims(3)):
        steps.append("opened")
    assert not steps


def test_the_users_own_handler_gets_the_signal_and_other_threads_need_none():
    model, seen = tiny.loaded("gpt2"), []
    usual = signal.signal(signal.SIGINT, own := lambda *_: seen.append("handled"))
    try:
        with mf.patched(model, mf.zero_dims(3)):
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is own
    finally:
        signal.signal(signal.SIGINT, usual)
    thread = threading.Thread(target=lambda: seen.append(mf.evaluate(model, tiny.problems(2)).loss > 0))
    thread.start()
    thread.join()
    assert seen == ["handled", True]
