"""What a call no longer needs is freed as it returns. Python's search for cycles may not come for minutes."""

import gc
import weakref

import pytest
import torch

import mechfourier as mf
from mechfourier.models.series import Entry
from tests import tiny
from tests.circuits.test_trace import ragged_pairs

CALLS = {
    "ablate": lambda model: mf.ablate(model, tiny.problems(4), controls=2),
    "lens": lambda model: mf.fourier_lens(model, tiny.problems(4)),
    "trace": lambda model: mf.trace(model, *ragged_pairs(tiny.pair("gpt2")[0]), controls=2),
    "outliers": lambda model: mf.find_outliers(model, tiny.texts(4), candidates=2, controls=2),
    "weights": lambda model: mf.sweep(model, tiny.texts(2), {"one": mf.zero_weights([(1, 2, 3)])}, controls=2),
    "rounding": lambda model: mf.outliers.quantization_damage(model, tiny.texts(4), candidates=2, controls=2),
}


def tensors_in_cycles(call):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        call()
        gc.collect()
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("name", CALLS)
def test_an_analysis_leaves_no_tensor_in_a_cycle(name):
    model = tiny.loaded("gpt2")
    assert tensors_in_cycles(lambda: CALLS[name](model)) == 0


def test_a_cycle_is_noticed():
    def tie():
        knot = [torch.ones(1)]
        knot.append(knot)

    assert tensors_in_cycles(tie) == 1


def test_a_large_model_of_a_series_is_freed_before_the_next(tmp_path):
    for part in tiny.plain("llama", intermediate_size=2048):
        part.save_pretrained(tmp_path)
    assert Entry("large", tmp_path).use(weakref.ref, "cpu")() is None
