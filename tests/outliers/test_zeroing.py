import copy

import pytest
import torch

import mechfourier as mf
from tests import tiny

TOKENS, DIMS = torch.arange(7, 19).reshape(2, 6), [3, 40]


def edited(plain, chosen):
    """A copy with the gain and bias of the chosen norms set to zero, by name."""
    plain = copy.deepcopy(plain)
    for name, module in plain.named_modules():
        if "Norm" in type(module).__name__ and hasattr(module, "weight") and chosen(name):
            module.weight.data[DIMS] = -1 if "Gemma" in type(module).__name__ else 0
            if getattr(module, "bias", None) is not None:
                module.bias.data[DIMS] = 0
    return plain


def is_default_norm(family, name):
    if family in ("bert", "roberta"):
        return name.endswith("output.LayerNorm") and "attention" not in name
    if family == "distilbert":
        return name.endswith("output_layer_norm")
    return not ("q_norm" in name or "k_norm" in name or "lm_head" in name or (family == "gemma2" and "post_" in name))


@pytest.mark.parametrize("family", tiny.DECODERS + tiny.ENCODERS)
def test_zeroing_equals_editing_the_weights_in_plain_hugging_face(family):
    plain, model = tiny.pair(family)
    for layers, within in ((None, ""), ([1], ".1.")):
        wanted = edited(plain, lambda name, within=within: is_default_norm(family, name) and within in name)(
            TOKENS
        ).logits
        assert not torch.allclose(wanted, plain(TOKENS).logits, atol=1e-3)
        mute = mf.zero_dims(DIMS, layers=layers)
        with mf.patched(model, mute):
            torch.testing.assert_close(model(TOKENS), wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            model.run_with_hooks(TOKENS, fwd_hooks=mute.hooks(model)), wanted, atol=1e-4, rtol=1e-4
        )


def test_other_norms_can_be_chosen():
    plain, model = tiny.pair("bert")
    wanted = edited(plain, lambda name: "embeddings" in name or "attention" in name)(TOKENS).logits
    with mf.patched(model, mf.zero_dims(DIMS, norms=["ln1", "embed_ln"])):
        torch.testing.assert_close(model(TOKENS), wanted, atol=1e-4, rtol=1e-4)


def test_vit_and_wav2vec2_match_plain_hugging_face(tmp_path):
    generator = torch.Generator().manual_seed(0)
    pixels, sound = torch.randn(2, 3, 16, 16, generator=generator), torch.randn(1, 4000, generator=generator)
    cases = [
        (tiny.vit(), pixels, lambda name: True),
        (tiny.wav2vec2(tmp_path), sound, lambda name: "final_layer_norm" in name),
        (tiny.wav2vec2(tmp_path, do_stable_layer_norm=True), sound, lambda name: ".encoder." in name),
    ]
    for (plain, processor), inputs, chosen in cases:
        model = mf.load(plain, tokenizer=processor)
        with mf.patched(model, mf.zero_dims(DIMS)):
            torch.testing.assert_close(model(inputs), edited(plain, chosen)(inputs).logits, atol=1e-4, rtol=1e-4)


def test_mean_replacement_and_clamping():
    model, texts, name = tiny.loaded("bert"), tiny.texts(3), "blocks.0.hook_resid_post"
    states = [
        model.run_with_cache(model.tokenizer(text, return_tensors="pt")["input_ids"])[1][name][0] for text in texts
    ]
    before = model.run_with_cache(TOKENS)[1][name]
    for edit, column in (
        (mf.outliers.mean_dims(3, texts), torch.cat(states)[:, 3].mean()),
        (mf.outliers.clamp_dims(3, 0.2), before[..., 3].clamp(-0.2, 0.2)),
    ):
        wanted = before.clone()
        wanted[..., 3] = column
        with mf.patched(model, edit):
            torch.testing.assert_close(model.run_with_cache(TOKENS)[1][name], wanted)


def test_no_dimensions_is_no_change():
    model = tiny.loaded("bert")
    wanted = model(TOKENS)
    with mf.patched(model, mf.zero_dims([])):
        assert torch.equal(model(TOKENS), wanted)


@pytest.mark.parametrize(
    ("model", "make", "message"),
    [
        (lambda: tiny.loaded("bert"), lambda: mf.zero_dims([64]), "run from 0 to 63"),
        (lambda: tiny.loaded("bert"), lambda: mf.zero_dims([-1]), "counting from 0"),
        (lambda: tiny.loaded("bert"), lambda: mf.zero_dims([1.5]), "whole numbers"),
        (lambda: tiny.loaded("bert"), lambda: mf.zero_dims(1, norms="ln_final"), "'embed_ln'"),
        (lambda: tiny.folded("gpt2"), lambda: mf.zero_dims(1), "folded"),
    ],
)
def test_bad_input_is_explained(model, make, message):
    with pytest.raises(mf.InputError, match=message):
        make().hooks(model())
