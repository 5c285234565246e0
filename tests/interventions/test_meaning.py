"""Positions, number spaces and threads: an intervention does what the user meant, or says why it cannot."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mechfourier as mf
from tests import tiny

FLIP = mf.Intervention(lambda x: -3 * x, sites="mlp", layers=0)


@pytest.mark.parametrize("prepend_bos", [False, True])
@pytest.mark.parametrize("positions", ["last", [0]])
def test_an_end_token_that_a_string_really_holds_is_not_padding(prepend_bos, positions):
    plain, tokenizer = tiny.plain("gpt2")
    model = mf.load(plain, tokenizer=tokenizer, prepend_bos=prepend_bos)
    prompts = ["Total of 3<end>", "<end>Total of", "Total of 3 and 4. Answer:"]
    with mf.patched(model, mf.Intervention(lambda x: -3 * x, sites="mlp", layers=0, positions=positions)):
        for together in (model(prompts), model.run_with_cache(prompts)[0]):
            for row, prompt in enumerate(prompts):
                alone = model(prompt)[0]
                torch.testing.assert_close(together[row, : len(alone)], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("positions", ["last", [-2]])
@pytest.mark.parametrize("prompt", ["Total of 3", ["Total of 3", "Total of 3 and 4. Answer:"]])
def test_generation_is_the_same_with_its_cache_and_without(positions, prompt):
    model = tiny.loaded("llama")
    settings = {"max_new_tokens": 8, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with mf.patched(model, mf.Intervention(lambda x: -9 * x, sites="mlp", layers=0, positions=positions)):
        cached, uncached = (model.generate(prompt, use_past_kv_cache=cache, **settings) for cache in (True, False))
    assert cached == uncached != model.generate(prompt, **settings)
    assert "generate" not in vars(model)


def test_several_arguments_do_what_nested_blocks_do():
    model, problems = tiny.loaded("gpt2"), mf.addition(operands=range(10)).train[:8]
    first, second = mf.remove_periods(5, numbers=[f" {n}" for n in range(20)]), mf.high_pass()
    with mf.patched(model, first, second):
        together = mf.evaluate(model, problems).loss
    with mf.patched(model, first), mf.patched(model, second):
        assert mf.evaluate(model, problems).loss == together
    assert mf.sweep(model, problems, {"both": [first, second]}, controls=0).table["loss"][1] == pytest.approx(together)


def test_filters_that_spell_numbers_differently_are_not_scored_in_either():
    model, spaced = tiny.loaded("gpt2"), mf.remove_periods(5, numbers=[f" {n}" for n in range(20)])
    with mf.patched(model, mf.high_pass(), spaced):
        with pytest.raises(mf.InputError, match="spell numbers differently"):
            mf.evaluate(model, tiny.problems(2))
        assert mf.evaluate(model, tiny.problems(2), numbers=40).loss > 0


def test_two_threads_take_turns_and_leave_no_hook():
    model, texts = tiny.loaded("gpt2"), tiny.texts(2)

    def damage(dim):
        return mf.outliers.dim_damage(model, texts, dim, controls=1).table["loss"].tolist()

    wanted, logits = [damage(dim) for dim in range(4)], model(torch.tensor([[5, 6]]))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(damage, range(4))) == wanted
    assert torch.equal(model(torch.tensor([[5, 6]])), logits)
    assert mf.evaluate(model, texts).provenance["active"] == []


def test_one_threads_intervention_never_reaches_anothers_score():
    model = tiny.loaded("gpt2")
    with mf.patched(model, FLIP), ThreadPoolExecutor(1) as pool, pytest.raises(mf.InputError, match="Another thread"):
        pool.submit(mf.evaluate, model, tiny.problems(2)).result()
