"""Bridges that a user booted, of families that have no row, against `mf.load` of the same weights."""

import copy
import gc
import weakref
from unittest.mock import Mock

import pytest
import torch
from pandas.testing import assert_frame_equal
from transformer_lens.model_bridge import TransformerBridge

import mechfourier as mf
from mechfourier.models import conversion
from tests import tiny
from tests.models.test_inferred import DIMS, TOKENS, assert_close, pair

REFUSED = {"gemma4": "hooks do not follow the model", "falcon rw": "output is not the model's"}
pytestmark = pytest.mark.skipif(tiny.ON_VERSION_3, reason="its Bridge cannot run several of these families")


@pytest.fixture
def boot(tmp_path):
    def booted(name):
        for part in copy.deepcopy((pair(name)[0], pair(name)[1].tokenizer)):
            part.save_pretrained(tmp_path)
        bridge = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
        bridge.cfg.default_prepend_bos = False
        return bridge

    return booted


def assert_same(analysis, bridge, name):
    ours, wanted = (analysis(model).table for model in (bridge, pair(name)[1]))
    assert_frame_equal(ours, wanted, atol=1e-3, rtol=1e-3)


def swept(model):
    conditions = {"dims": mf.zero_dims(DIMS), "rounded": mf.quantized(bits=4)}
    return mf.sweep(model, tiny.problems(4), conditions, controls=0)


def attributed(model):
    return mf.fourier.attribute(model, tiny.problems(3))


@pytest.mark.parametrize("name", [name for name in tiny.INFERRED if name not in REFUSED])
def test_a_booted_bridge_gives_the_results_of_a_loaded_model(name, boot):
    bridge = boot(name)
    assert_same(swept, bridge, name)
    assert_same(attributed, bridge, name)


@pytest.mark.parametrize("name", ["falcon 7b", "lfm2"])
def test_it_has_the_same_outliers_and_heads(name, boot):
    bridge, texts = boot(name), [text[:100] for text in tiny.texts(4)]
    assert_same(lambda model: mf.find_outliers(model, texts, controls=2), bridge, name)
    ours, theirs = (pair(name)[1].tokenizer(text, return_tensors="pt")["input_ids"] for text in ("3 4:", "8 1:"))
    ids = bridge.tokenizer.convert_tokens_to_ids([str(number) for number in range(20)])
    gains = (bridge(theirs) - bridge(ours))[0, -1, ids]
    problems, sources = mf.Problems(["3 4:"], [int(gains.argmin())]), mf.Problems(["8 1:"], [int(gains.argmax())])
    assert_same(lambda model: mf.trace(model, problems, sources, circuit=False), bridge, name)


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_one_that_differs_from_the_model_is_refused(name, folded, boot):
    bridge = boot(name)
    if folded:
        bridge.enable_compatibility_mode(disable_warnings=True)
    for analysis in (swept, attributed):
        with pytest.raises(mf.InputError, match=rf"{REFUSED[name]}.*mf\.load"):
            analysis(bridge)


def test_one_that_cannot_be_tried_keeps_the_lens(boot):
    bridge, problems = boot("bloom"), tiny.problems(3)
    bridge.enable_compatibility_mode(disable_warnings=True)
    logits = [bridge(problems[row].encode(bridge).tokens)[0, -1] for row in range(3)]
    wanted = torch.stack(logits)[range(3), problems.encode(bridge).answer_ids].mean().item()
    assert attributed(bridge).table["logit"].sum() == pytest.approx(wanted, abs=1e-3)
    with pytest.raises(mf.InputError, match=r"mf\.load"):
        swept(bridge)


def test_the_trial_runs_once_on_shared_weights_and_leaves_the_bridge_and_its_hooks_alone(boot, monkeypatch):
    bridge, calls = boot("granite"), []
    monkeypatch.setattr(conversion, "family_for", infer := Mock(wraps=conversion.family_for))
    bridge.add_hook("blocks.1.hook_mlp_out", lambda x, hook: calls.append(hook) or 2 * x)
    bridge.original_model.model.norm.register_forward_hook(lambda _module, _args, x: x + 1)
    before = bridge.train()(TOKENS)
    settings, seed = (bridge.cfg.model_name, bridge.original_model.config.to_dict()), torch.get_rng_state()
    for _ in range(2):
        assert mf.Study(bridge).parts.family == pair("granite")[1].family
    assert (infer.call_count, len(calls), bridge.training) == (1, 1, True)
    assert settings == (bridge.cfg.model_name, bridge.original_model.config.to_dict())
    assert torch.get_rng_state().equal(seed)
    assert_close(bridge(TOKENS), before)
    assert set(infer.call_args.args[0].parameters()) == set(bridge.original_model.parameters())
    held, bridge = weakref.ref(bridge), None
    gc.collect()
    assert held() is None
