import copy
import gc
import json
import warnings
from contextlib import nullcontext

import psutil
import pytest
import torch
import transformers

import mechfourier as mf
from mechfourier.models import families
from tests import tiny
from tests.pretend_gpus import PretendGpus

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


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    plain, tokenizer = tiny.plain("bert", "")
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    plain.config.architectures = ["BertForMaskedLM"]
    plain.config.save_pretrained(tmp_path)
    with pytest.raises(mf.InputError, match="would be left random"):
        mf.load(tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.load(tiny.pair("gpt2")[0]), "Pass tokenizer="),
        (lambda: mf.load(tiny.loaded("gpt2")), "already a TransformerLens model"),
        (lambda: mf.load(3), "not int"),
        (lambda: mf.load("gpt2", device="abacus"), "cannot be used"),
        (lambda: mf.load("gpt2", dtype="int4"), "not known"),
        (lambda: mf.load("gpt2", dtype=torch.int8), "not known"),
        (lambda: mf.load(tiny.pair("gpt2")[0], tokenizer=3), "not int"),
        (lambda: mf.load("./absent"), "no such folder"),
        (lambda: mf.load(__file__), "is a file"),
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
        with mf.patched(model, mf.high_pass(positions="all"), mf.zero_dims([3], layers=[1])):
            results.append(
                (mf.fourier_lens(model, tiny.problems()).table["magnitude"], mf.evaluate(model, tiny.texts(3)).loss)
            )
    assert results[1][0].to_numpy() == pytest.approx(results[0][0].to_numpy(), rel=1e-3, abs=1e-5)
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-5)


def saved(folder, family="gpt2", head=None, as_bin=False):
    plain, tokenizer = tiny.plain(family, head)
    plain.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if as_bin:
        (folder / "model.safetensors").unlink()
        torch.save(plain.state_dict(), folder / "pytorch_model.bin")
    return plain


def assert_gives(model, wanted, input=TOKENS):
    torch.testing.assert_close(model(input), wanted, atol=1e-4, rtol=1e-4)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_checkpoint_loads_but_cannot_run_code(tmp_path):
    plain = saved(tmp_path, as_bin=True)
    assert_gives(mf.load(tmp_path), plain(TOKENS).logits)
    torch.save(plain.state_dict() | {"extra": MakesAFile(tmp_path / "made")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(mf.InputError, match="other than tensors"):
        mf.load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.json"])
def test_a_truncated_checkpoint_is_explained(file, share, tmp_path):
    saved(tmp_path, as_bin=file.endswith(".bin"))
    whole = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(mf.InputError, match=f"{file} is truncated or damaged"):
        mf.load(tmp_path)


def test_a_classifier_without_its_pooler_is_refused(tmp_path):
    plain = saved(tmp_path, "bert", "ForSequenceClassification")
    plain.save_pretrained(tmp_path, state_dict={k: v for k, v in plain.state_dict().items() if "pooler" not in k})
    with pytest.raises(mf.InputError, match=r"pooler.*left random"):
        mf.load(tmp_path)


def test_a_revision_of_a_folder_is_not_ignored_in_silence(tmp_path):
    saved(tmp_path)
    with pytest.warns(UserWarning, match="has no effect"):
        mf.load(tmp_path, revision="step1")


@pytest.mark.parametrize("part", ["model", "forward", "block", "in place", "data parallel"])
def test_a_compiled_or_wrapped_model_loads_with_working_hooks(part):
    plain, tokenizer = tiny.plain("gpt2")
    wanted, given = plain(TOKENS).logits, plain
    if part == "model":
        given = torch.compile(plain)
    elif part == "forward":
        plain.forward = torch.compile(plain.forward)
    elif part == "block":
        plain.transformer.h[1] = torch.compile(plain.transformer.h[1])
    elif part == "in place":
        plain.compile()
    else:
        given = torch.nn.DataParallel(plain)
    model = mf.load(given, tokenizer=tokenizer)
    assert_gives(model, wanted)
    with model.hooks([("blocks.1.hook_mlp_out", lambda x, hook: 0 * x)]):
        assert not torch.allclose(model(TOKENS), wanted, atol=0.01)


def test_a_forward_that_would_pass_the_hooks_by_is_refused():
    plain, tokenizer = tiny.plain("gpt2")
    forward = plain.forward
    plain.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    with pytest.raises(mf.InputError, match="was replaced by a function"):
        mf.load(plain, tokenizer=tokenizer)


def test_question_answering_and_token_heads_give_their_logits_and_can_be_analysed():
    plain, tokenizer = tiny.plain("bert", "ForQuestionAnswering")
    model, wanted = mf.load(plain, tokenizer=tokenizer), plain(TOKENS)
    assert_gives(model, torch.stack([wanted.start_logits, wanted.end_logits], dim=-1))
    plain.bert.encoder.layer[1].output.LayerNorm.bias.data[17] = 30
    assert 17 in mf.find_outliers(mf.load(plain, tokenizer=tokenizer), tiny.texts()).table["dim"].tolist()
    plain, tokenizer = tiny.plain("bert", "ForTokenClassification", return_dict=False)
    assert_gives(mf.load(plain, tokenizer=tokenizer), plain(TOKENS)[0])


def test_a_head_that_needs_other_inputs_is_refused():
    plain, tokenizer = tiny.plain("bert", "ForMultipleChoice")
    with pytest.raises(mf.InputError, match="does not run on input_ids alone"):
        mf.load(plain, tokenizer=tokenizer)


def test_a_model_with_integer_weights_is_refused_before_it_runs():
    plain, tokenizer = tiny.plain("llama")
    layer = plain.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(mf.InputError, match="quantised"):
        mf.load(plain, tokenizer=tokenizer)


def test_a_cast_gives_what_loading_in_that_precision_gives(tmp_path):
    plain = saved(tmp_path, "llama")
    tokens = torch.arange(5, 105)[None]
    cast = mf.load(plain, tokenizer=tmp_path, dtype="bfloat16")
    assert torch.equal(cast(tokens), mf.load(tmp_path, dtype="bfloat16")(tokens))


def test_a_cast_that_overflows_is_refused_but_a_model_that_overflows_as_given_is_not():
    plain, tokenizer = tiny.plain("gpt2")
    plain.transformer.h[0].mlp.c_proj.bias.data[3] = 1e5
    with pytest.raises(mf.InputError, match="overflow"):
        mf.load(plain, tokenizer=tokenizer, dtype="float16")
    with pytest.warns(UserWarning, match="NaN or infinity"):
        assert mf.load(plain.half(), tokenizer=tokenizer)(TOKENS).isnan().all()


def test_attention_that_overflows_only_with_hooks_is_refused_with_a_remedy_that_works():
    plain, tokenizer = tiny.plain("gpt_neox")
    plain.gpt_neox.layers[0].attention.query_key_value.bias.data.view(4, 3, 16)[:, :2, -1] = 300
    plain.half().set_attn_implementation("sdpa")
    with pytest.raises(mf.InputError, match=r"overflows.*dtype='float32'"):
        mf.load(plain, tokenizer=tokenizer)
    widened = mf.load(plain, tokenizer=tokenizer, dtype="float32")
    torch.testing.assert_close(widened(TOKENS), plain.float()(TOKENS).logits, atol=0.01, rtol=0)


def test_giving_up_transformer_lens_is_announced_only_where_it_should_have_managed():
    plain, tokenizer = tiny.plain("gpt2")
    plain.transformer.h[1].attn.c_attn.register_forward_hook(lambda module, args, output: 3 * output)
    with pytest.warns(UserWarning, match="could not take this GPT2LMHeadModel: its outputs differ"):
        assert_gives(mf.load(plain, tokenizer=tokenizer), plain(TOKENS).logits)
    for family in ("gpt2", "llama", "bert", "esm", "distilbert"):
        plain, tokenizer = tiny.plain(family)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "TransformerLens .* could not")
            mf.load(plain, tokenizer=tokenizer)


@pytest.mark.parametrize("modality", ["image", "audio"])
def test_a_model_of_images_or_sounds_is_checked_too(modality, tmp_path):
    plain, processor = tiny.vit(num_labels=1) if modality == "image" else tiny.wav2vec2(tmp_path)
    input = torch.randn((2, 3, 16, 16) if modality == "image" else (2, 3000))
    model = mf.load(plain, tokenizer=processor)
    assert type(model).__name__ == ("HookedModel" if tiny.ON_VERSION_3 else "TransformerBridge")
    assert_gives(model, plain(input).logits, input)

    def shift_if_original(module, args, output):
        return output + 1 if module is head else output

    head = plain.classifier if modality == "image" else plain.lm_head
    head.register_forward_hook(shift_if_original)
    with pytest.raises(mf.InputError, match="as you passed it"):
        mf.load(plain, tokenizer=processor)


def test_a_registered_family_keeps_transformer_lens_and_a_wrong_one_is_refused(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    plain, tokenizer = tiny.plain("gpt2")
    paths = {"blocks": "h", "norms": ("ln_1", "ln_2"), "attention": "attn", "attn_proj": "attn.c_proj"}
    mf.register_family("gpt2", mf.Family(mlp_proj="mlp.c_proj", final_norm="ln_f", **paths))
    assert type(mf.load(plain, tokenizer=tokenizer)).__name__ != "HookedModel"
    mf.register_family("gpt2", mf.Family(mlp_proj="mlp.c_fc", **paths))
    with pytest.raises(mf.InputError, match="do not add up"):
        mf.load(plain, tokenizer=tokenizer)


def test_a_multimodal_model_gives_its_text_part():
    text, tokenizer = tiny.plain("gemma3_text")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    plain = tiny.randomise(transformers.Gemma3ForConditionalGeneration(config))
    model = mf.load(plain, tokenizer=tokenizer)
    assert_gives(model, plain(TOKENS).logits)
    assert not any("vision" in name for name, _ in model.named_parameters())
    assert_gives(mf.load(plain.model, tokenizer=tokenizer), plain.model(TOKENS).last_hidden_state)


def test_loading_leaves_the_random_state_and_mixed_modes_alone():
    plain, tokenizer = tiny.plain("gpt2")
    plain.train().transformer.h[0].eval()
    modes, state = [module.training for module in plain.modules()], torch.get_rng_state()
    mf.load(plain, tokenizer=tokenizer)
    assert [module.training for module in plain.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


def test_a_checkpoint_is_read_straight_onto_its_device(tmp_path, monkeypatch):
    for part in tiny.plain("llama"):
        part.save_pretrained(tmp_path)
    usual, asked = transformers.LlamaForCausalLM.from_pretrained, []

    def on_the_cpu(*args, device_map, **options):
        asked.append(device_map)
        with torch._C.DisableTorchFunction():
            return usual(*args, **options)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", on_the_cpu)
    with nullcontext() if torch.cuda.is_available() else PretendGpus():
        assert {weight.device.type for weight in mf.load(tmp_path, device="cuda:0").parameters()} == {"cuda"}
    assert asked == [{"": torch.device("cuda:0")}]


def test_a_checkpoint_keeps_its_precision_where_fp32_would_not_fit_and_is_refused_where_that_would_not(
    tmp_path, monkeypatch
):
    plain, tokenizer = tiny.plain("llama")
    plain.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    count = sum(weight.numel() for weight in plain.parameters())

    def precision(bytes_for_each, **options):
        monkeypatch.setattr("mechfourier.models.loading.free_memory", lambda device: bytes_for_each * count)
        return next(mf.load(tmp_path, device="cpu", **options).parameters()).dtype

    assert precision(5) == torch.float32
    with pytest.warns(UserWarning, match="stays in torch.bfloat16"):
        assert precision(3) == torch.bfloat16
    (tmp_path / "model.safetensors").unlink()  # No weight is read before a refusal.
    with pytest.raises(mf.InputError, match="dtype='bfloat16' to halve"):
        precision(3, dtype="float32")
    with pytest.raises(mf.InputError, match="Pass device_map='auto'"):
        precision(1)


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="This system does not list mapped files.")
def test_a_checkpoint_whose_weights_are_copied_is_not_also_kept_mapped(tmp_path, monkeypatch):
    plain, tokenizer = tiny.plain("bert")
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr("mechfourier.models.loading.ALIGNMENT", 2**30)
    model = mf.load(tmp_path, device="cpu")
    gc.collect()
    assert model is not None and not [own for own in psutil.Process().memory_maps() if str(tmp_path) in own.path]
