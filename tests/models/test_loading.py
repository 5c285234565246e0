import copy
import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import mechfourier as mf
from tests import tiny

pytestmark = pytest.mark.both_versions
TOKENS = torch.arange(7, 19).reshape(2, 6)


@pytest.mark.parametrize("family", tiny.DECODERS + tiny.ENCODERS)
def test_a_loaded_model_gives_the_logits_of_plain_hugging_face(family):
    plain, model = tiny.pair(family)
    torch.testing.assert_close(model(TOKENS), plain(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert not model.training
    _, cache = model.run_with_cache(TOKENS)
    assert cache["blocks.1.hook_resid_post"].shape == (2, 6, tiny.WIDTH)


def test_load_returns_transformer_lens_own_class_where_there_is_one():
    assert type(tiny.loaded("gpt2")).__name__ == ("HookedTransformer" if tiny.ON_VERSION_3 else "TransformerBridge")
    assert type(tiny.loaded("bert")).__name__ == ("HookedModel" if tiny.ON_VERSION_3 else "TransformerBridge")
    assert type(tiny.loaded("esm")).__name__ == "HookedModel"


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "esm"])
def test_the_given_model_is_unchanged_and_still_saves_and_trains(family, tmp_path):
    plain, tokenizer = tiny.plain(family)
    plain.train()
    before, vocabulary = copy.deepcopy(plain.state_dict()), len(tokenizer)
    mf.evaluate(mf.load(plain, tokenizer=tokenizer), tiny.texts(3))
    mf.load(plain, tokenizer=tokenizer, dtype="float64")
    assert plain.training
    assert len(tokenizer) == vocabulary
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks for module in plain.modules())
    plain.save_pretrained(tmp_path)
    plain(TOKENS, labels=TOKENS).loss.backward()
    assert plain.get_input_embeddings().weight.grad.any()


def test_folding_the_loaded_model_spares_the_given_one():
    plain, tokenizer = tiny.plain("gpt2")
    before = copy.deepcopy(plain.state_dict())
    model = mf.load(plain, tokenizer=tokenizer)
    model.process_weights_() if tiny.ON_VERSION_3 else model.enable_compatibility_mode(disable_warnings=True)
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)


def test_weights_are_shared():
    plain, model = tiny.pair("esm" if tiny.ON_VERSION_3 else "llama")
    assert {weight.data_ptr() for weight in plain.parameters()} <= {weight.data_ptr() for weight in model.parameters()}


def test_adapters_are_merged_from_memory_and_from_a_folder(tmp_path):
    plain, tokenizer = tiny.plain("llama")
    plain.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(str(tmp_path / "base"))
    tuned = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "lora")
    wanted = tuned(TOKENS).logits
    assert not torch.allclose(wanted, plain(TOKENS).logits, atol=0.01)
    for model in (mf.load(tuned), mf.load(tmp_path / "lora"), mf.load(tmp_path / "base", adapter=tmp_path / "lora")):
        torch.testing.assert_close(model(TOKENS), wanted, atol=1e-4, rtol=1e-4)
    assert torch.equal(tuned(TOKENS).logits, wanted)


def test_bos_comes_from_the_argument_then_the_run_then_the_tokenizer(tmp_path):
    plain, tokenizer = tiny.plain("gpt2")
    assert not mf.load(plain, tokenizer=tokenizer).cfg.default_prepend_bos
    assert mf.load(plain, tokenizer=tiny.decoder_tokenizer(bos=True)).cfg.default_prepend_bos
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "mechfourier.json").write_text(json.dumps({"format": 1, "prepend_bos": True}))
    with_bos, without = (
        tiny.problems(1).encode(mf.load(tmp_path, prepend_bos=given)).tokens[0] for given in (None, False)
    )
    assert with_bos.tolist() == [tokenizer.bos_token_id, *without.tolist()]


def test_a_checkpoint_without_its_head_or_in_a_pickle_is_refused(tmp_path):
    plain, tokenizer = tiny.plain("bert", "")
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    plain.config.architectures = ["BertForMaskedLM"]
    plain.config.save_pretrained(tmp_path)
    with pytest.raises(mf.InputError, match="would be left random"):
        mf.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(mf.InputError, match="safetensors"):
        mf.load(tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.load(tiny.pair("gpt2")[0]), "Pass tokenizer="),
        (lambda: mf.load(tiny.loaded("gpt2")), "already a TransformerLens model"),
        (lambda: mf.load(3), "not int"),
        (lambda: mf.load("gpt2", device="abacus"), "cannot be used"),
        (lambda: mf.load("gpt2", dtype="int4"), "not known"),
        (lambda: mf.evaluate(tiny.pair("gpt2")[0], tiny.problems()), r"Use mf\.load"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message) as raised:
        call()
    assert isinstance(raised.value, mf.MechFourierError)


def test_a_model_spread_by_device_map_gives_the_same_results(tmp_path):
    from accelerate import dispatch_model

    plain, tokenizer = tiny.plain("llama")
    whole = mf.load(copy.deepcopy(plain), tokenizer=tokenizer)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.2"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    spread = mf.load(dispatch_model(plain, places, offload_dir=tmp_path), tokenizer=tokenizer)
    assert any(weight.is_meta for weight in spread.parameters())
    results = []
    for model in (whole, spread):
        with mf.patched(model, mf.high_pass(), mf.zero_dims([3], layers=[1])):
            results.append(
                (mf.fourier_lens(model, tiny.problems()).table["magnitude"], mf.evaluate(model, tiny.texts(3)).loss)
            )
    assert results[1][0].to_numpy() == pytest.approx(results[0][0].to_numpy(), rel=1e-3, abs=1e-5)
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-5)


def test_tokens_that_the_user_added_survive(tmp_path):
    plain, tokenizer = tiny.plain("gpt2")
    tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<mine>"])
    assert "<mine>" in mf.load(plain, tokenizer=tokenizer).tokenizer.get_vocab()
