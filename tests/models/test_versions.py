"""The pair of versions in which the Bridge is known to compute wrong logits."""

import pytest

import mechfourier as mf
from mechfourier.models import versions
from tests import tiny

needs_a_bridge = pytest.mark.skipif(tiny.ON_VERSION_3, reason="mf.load gives no Bridge")


def pretend(monkeypatch, transformer_lens, transformers):
    monkeypatch.setattr(versions, "installed", {"transformer-lens": transformer_lens, "transformers": transformers}.get)


@pytest.mark.parametrize(
    ("transformer_lens", "transformers", "is_bad"),
    [((3, 9), (5, 23), False), ((3, 9), (5, 24), True), ((4, 5), (5, 100), True), ((4, 6), (5, 27), False)],
)
def test_only_an_old_bridge_with_new_transformers_is_at_fault(monkeypatch, transformer_lens, transformers, is_bad):
    pretend(monkeypatch, transformer_lens, transformers)
    assert bool(versions.bridge_fault()) == is_bad


@needs_a_bridge
def test_a_users_bridge_is_refused_and_load_hooks_the_model_itself(monkeypatch):
    bridge, (plain, tokenizer) = tiny.loaded("gpt2"), tiny.plain("gpt2")
    pretend(monkeypatch, (4, 3), (5, 27))
    with pytest.raises(mf.InputError, match=r"transformers<5\.24"):
        mf.evaluate(bridge, tiny.problems())
    with pytest.warns(mf.MechFourierWarning, match="ignores cached keys and values"):
        assert type(mf.load(plain, tokenizer=tokenizer)).__name__ == "HookedModel"
