"""A finished result outlives whatever happens next, and a folder never holds parts of two runs."""

import errno
import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import mechfourier as mf
from mechfourier.cli.main import main
from mechfourier.suites import outliers
from mechfourier.suites.runner import Analysis
from tests import tiny

REFUSAL = mf.InputError("It has experts.")


def giving(value):
    return Analysis(lambda _: mf.Result(table=pd.DataFrame({"value": [value]}), notes=[f"It is {value}."]))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command `outliers` with these analyses, and returns its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)
    model = tiny.loaded("bert")
    monkeypatch.setattr(mf, "load", lambda *_, **__: model)

    def call(flags="", **analyses):
        monkeypatch.setattr(outliers, "ANALYSES", analyses)
        line = f"mechfourier outliers model --out result --only {','.join(analyses)} {flags}"
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path("result").iterdir()}


def assert_holds(**values):
    files = [f"{name}.{suffix}" for name in values for suffix in ("csv", "safetensors")]
    assert set(contents()) == {*files, "report.html", "summary.json"}
    assert list(json.loads(contents()["summary.json"])["results"]) == list(values)
    assert contents()["report.html"].count(b"<section>") == len(values)
    for name, value in values.items():
        assert mf.load_result(f"result/{name}.safetensors").table["value"].item() == value
        assert f"It is {value}.".encode() in contents()["report.html"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [(REFUSAL, "experts"), (torch.OutOfMemoryError(), "not enough memory"), (MemoryError(), "not enough memory")],
)
def test_an_analysis_that_fails_costs_no_other(run, error, reason):
    code, out, message = run(first=giving(1), second=Analysis(raising(error)), third=giving(3))
    assert (code, message.count("\n"), "It is 1." in out, "It is 3." in out) == (2, 1, True, True)
    assert reason in message
    assert_holds(first=1, third=3)


@pytest.mark.parametrize("flags", ["", "--json"])
def test_ctrl_c_keeps_what_was_finished(run, flags):
    code, out, _ = run(flags, first=giving(1), second=Analysis(raising(KeyboardInterrupt())), third=giving(3))
    assert (code, "It is 1." in out) == (130, True)
    assert_holds(first=1)


def test_a_result_is_out_before_the_next_analysis_starts(run, capsys):
    def second(study):
        assert_holds(first=1)
        assert "It is 1." in capsys.readouterr().out
        return giving(2).run(study)

    assert run(first=giving(1), second=Analysis(second))[0] == 0
    assert_holds(first=1, second=2)


def test_what_can_be_known_is_refused_before_anything_runs(run):
    never = raising(AssertionError("It ran."))
    assert run(first=Analysis(never), second=Analysis(never, check=raising(REFUSAL))) == (2, "", f"Error: {REFUSAL}\n")
    assert not Path("result").exists()


def test_in_python_a_refusal_is_a_warning_and_an_interrupt_carries_the_report(monkeypatch):
    analyses = {"first": giving(1), "no": Analysis(raising(REFUSAL)), "stop": Analysis(raising(KeyboardInterrupt()))}
    monkeypatch.setattr(outliers, "ANALYSES", analyses)
    with pytest.warns(mf.MechFourierWarning, match="experts"):
        report = mf.analyse_outliers(tiny.loaded("bert"), tiny.texts(), only=["first", "no"])
    assert (list(report), report.skipped) == (["first"], {"no": str(REFUSAL)})
    with pytest.raises(KeyboardInterrupt) as stopped:
        mf.analyse_outliers(tiny.loaded("bert"), tiny.texts(), only=["first", "stop"])
    assert list(stopped.value.report) == ["first"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_whichever_write_fails_under_force_the_folder_holds_one_run(run, monkeypatch, error):
    monkeypatch.setattr("mechfourier.report.page.get_plotlyjs", str)
    replace = Path.replace
    for failing in range(100):
        assert run("--force", first=giving(1), stale=giving(2))[0] == 0
        before, calls = contents(), iter(range(100))

        def replace_or_fail(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_fail)
            code = run("--force", first=giving(5))[0]
        if contents() != before:
            break
        assert code in (2, 130)
    assert failing >= 8
    assert_holds(first=5)


def test_a_folder_in_a_files_place_is_never_replaced(run):
    run(first=giving(1))
    Path("result/second.csv/mine").mkdir(parents=True)
    before = contents()
    code, _, message = run("--force", second=giving(2))
    assert (code, "second.csv is a folder" in message, contents()) == (2, True, before)


def test_a_page_that_cannot_be_drawn_does_not_cost_the_numbers(run, monkeypatch):
    monkeypatch.setattr(mf.Result, "figures", raising(REFUSAL))
    assert run(first=giving(1))[0] == 2
    assert set(contents()) == {"first.csv", "first.safetensors", "summary.json"}


def test_the_steps_and_the_time_left_are_shown(run):
    with mf.options(progress=True):
        shown = run(first=giving(1), second=giving(2))[2]
    assert "Step 2 of 2: second [00:0" in shown
    assert "so far, about 00:0" in shown
