"""The short names that tell interventions apart in labels and provenance."""

import os
import subprocess
import sys
import threading

import pandas as pd
import pytest
import torch

import mechfourier as mf
from mechfourier.core.fingerprint import fingerprint
from tests import tiny

CELL = """
class Scale:
    def __init__(self, by): self.by = by
    def __call__(self, x): return x * self.by
scale, sites = Scale(BY), {"attn", "mlp", "resid", "embed"}
def edit(x, site="mlp"): return scale(x) if site in sites else edit(x)
"""


def from_cell(by, file="cell"):
    names = {"__name__": "__main__", "__package__": None, "BY": by}
    exec(compile(CELL, file, "exec"), names)
    return names["edit"]


def test_a_notebooks_function_goes_by_its_code_and_values_and_not_by_its_cell():
    assert fingerprint(from_cell(2, "first")) == fingerprint(from_cell(2, "second")) != fingerprint(from_cell(3))
    assert fingerprint(from_cell(torch.ones(3))) == fingerprint(from_cell(torch.ones(3)))
    assert fingerprint(from_cell(torch.ones(3))) != fingerprint(from_cell(torch.zeros(3)))


def test_functions_that_can_be_imported_go_by_their_names():
    functions = [tiny.texts, tiny.problems, torch.neg, torch.relu, torch.nn.functional.gelu, torch.Tensor.abs, abs, max]
    assert len({fingerprint(from_cell(function)) for function in functions}) == len(functions)


def test_equal_data_counts_alike_however_it_was_built():
    text = "one text"
    assert fingerprint([text, text]) == fingerprint([text, " ".join(text.split())]) != fingerprint([text])
    assert fingerprint(pd.DataFrame({"text": ["a"]})) == fingerprint(pd.DataFrame({"text": ["a"]}))


def test_a_function_may_hold_a_model_or_what_cannot_be_pickled_and_use_changes_nothing():
    model, problems = tiny.loaded("gpt2"), tiny.problems(2)
    held = [model, problems, threading.Lock(), (x for x in "ab"), sys.stdout, torch.Generator()]
    before = fingerprint(from_cell([held, 2]))
    mf.evaluate(model, problems)
    assert before == fingerprint(from_cell([held, 2])) != fingerprint(from_cell([held, 3]))


@pytest.mark.slow
def test_another_process_gives_the_same_name():
    script = f"from mechfourier.core.fingerprint import *\nBY = torch.ones(3)\n{CELL}\nprint(fingerprint(edit))"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert done.stdout.strip() == fingerprint(from_cell(torch.ones(3)))
