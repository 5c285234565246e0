"""The deployed formats and their exports, against plain Hugging Face models and the real quantisers."""

import copy
import json
import math
import pickle
import re
import shlex
import sys

import gguf
import pytest
import torch
import transformers
from compressed_tensors import quantization as ct
from torchao.quantization import quantize_

import mechfourier as mf
from mechfourier.interventions import as_format, export, remembering
from mechfourier.interventions.quantization import formats
from mechfourier.models.backends import backend_of
from tests import tiny
from tests.outliers.test_quantized import TEXTS, TOKENS, assert_rounds_alike, block_linears, logits, matrix, openings

GAUSSIAN = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
MANY_TOKENS = torch.randint(5, 60, (16, 32), generator=torch.Generator().manual_seed(0))


def by_gguf(weight, name="Q4_0"):
    kind = gguf.GGMLQuantizationType[name]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.contiguous().numpy(), kind), kind))


def coarse(weight):
    """One scale for the whole matrix, so that a part of it would be rounded differently."""
    step = weight.abs().max() / 3
    return weight.div_(step).round_().mul_(step)


def divergence(intact, changed):
    intact, changed = intact.float().log_softmax(-1), changed.float().log_softmax(-1)
    return (intact.exp() * (intact - changed)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("name", "error", "bits"),
    [
        ("FP8", 0.026, 8 + 16 / 1024),
        ("W8A8", 0.0078, 8 + 16 / 1024),
        ("W4A16", 0.111, 4.125),
        ("W4A16_ASYM", 0.101, 4 + 20 / 128),
        ("NVFP4", 0.096, 4.5),
        ("MXFP4", 0.115, 4.25),
        ("NF4", 0.092, 4.127),
        ("q4_0", 0.086, 4.5),
        ("Q5_0", 0.043, 5.5),
        ("Q8_0", 0.005, 8.5),
    ],
)
def test_each_format_has_its_known_error_and_size(name, error, bits):
    format = pickle.loads(pickle.dumps(as_format(name)))
    assert (format.weights(GAUSSIAN) - GAUSSIAN).norm() / GAUSSIAN.norm() == pytest.approx(error, abs=0.0012)
    assert format.bits(GAUSSIAN.shape) == pytest.approx(bits, abs=1e-3)
    assert (format.inputs is not None) == (name in ("FP8", "W8A8"))
    assert format.weights(torch.zeros(4, 128).half()).equal(torch.zeros(4, 128))


@pytest.mark.parametrize("name", [name for name in formats.NAMES if "llama.cpp" in as_format(name).tools])
def test_what_goes_to_llama_cpp_has_its_size_and_values(name):
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert as_format(name).bits(GAUSSIAN.shape) == 8 * size / count
    assert as_format(name).weights(GAUSSIAN).equal(by_gguf(GAUSSIAN, name))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi3", "llama", "bert"])
def test_a_mapping_rounds_each_layers_whole_matrix_along_its_inputs(family):
    plain, model = tiny.pair(family)
    slow = copy.deepcopy(plain)
    kinds = dict(zip(block_linears(slow), ["Q4_0", coarse, coarse, None, coarse] * 4, strict=False))
    for name, module in block_linears(slow).items():
        if kinds.get(name):
            matrix(module)[:] = (coarse if kinds[name] is coarse else by_gguf)(matrix(module).clone())
    assert_rounds_alike(logits(model, mf.quantized(format=kinds)), logits(slow), logits(plain))


def test_the_narrowest_name_in_a_mapping_wins():
    model = tiny.loaded("llama")
    wanted = logits(model, mf.quantized(format="Q4_0", only="mlp", keep="layers.1.mlp.up_proj"))
    for pairs in ([("mlp", "Q4_0"), ("1.mlp.up_proj", None)], [("1.mlp.up_proj", None), ("mlp", "Q4_0")]):
        assert logits(model, mf.quantized(format=dict(pairs))).equal(wanted)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma", "bert"])
@pytest.mark.parametrize("parts", [["embeddings"], ["head"], ["embeddings", "head"]], ids="+".join)
def test_the_embeddings_and_the_head_are_rounded_tied_or_not(family, parts):
    plain, model = tiny.pair(family)
    slow = copy.deepcopy(plain)
    modules = {"embeddings": slow.get_input_embeddings(), "head": slow.get_output_embeddings()}
    for part in parts:
        modules[part].weight = torch.nn.Parameter(by_gguf(modules[part].weight.data))
    rounding = mf.quantized(**dict.fromkeys(parts, "Q4_0"))
    assert_rounds_alike(logits(model, rounding), logits(slow), logits(plain))
    names = {module: name for name, module in slow.named_modules()}
    assert logits(model, mf.quantized(format={names[modules[p]]: "Q4_0" for p in parts})).equal(logits(model, rounding))


def test_a_sweep_sees_the_rounding_outside_the_blocks_when_logits_are_put_off(monkeypatch):
    model = tiny.loaded("llama")
    monkeypatch.setattr("mechfourier.models.forward._MOST_LOGITS", 1)
    conditions = {part: mf.quantized(**{part: "Q4_0"}) for part in ("embeddings", "head", "cache")}
    table = mf.sweep(model, tiny.texts(), conditions).table.set_index("condition")
    for name, rounding in conditions.items():
        with mf.options(fast=False), mf.patched(model, rounding):
            damage = mf.evaluate(model, tiny.texts()).loss - table["loss"]["intact"]
        assert table["damage"][name] == pytest.approx(damage, rel=0.05)
        assert abs(damage) > 1e-5


class RoundedCache(transformers.DynamicCache):
    def __init__(self, kinds):
        super().__init__()
        self.kinds = kinds

    def update(self, keys, values, *args, **kwargs):
        def stored(kind, x):
            rows = x.transpose(1, 2)
            return by_gguf(rows.flatten(2)).view_as(rows).transpose(1, 2) if kind in self.kinds else x

        return super().update(stored("keys", keys), stored("values", values), *args, **kwargs)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "hooked llama"])
@pytest.mark.parametrize("kinds", [["keys"], ["values"], ["keys", "values"]], ids="+".join)
@torch.no_grad()
def test_the_cache_is_rounded_as_a_hugging_face_cache_would_store_it(family, kinds):
    plain, model = tiny.pair(family.removeprefix("hooked "))
    model = tiny.rehooked("llama") if "hooked" in family else model
    ours = logits(model, mf.quantized(cache=dict.fromkeys(kinds, "Q4_0")))
    assert_rounds_alike(ours, plain(TOKENS, past_key_values=RoundedCache(kinds)).logits, logits(plain))


def test_generation_uses_the_rounded_cache_embeddings_and_head():
    model, tokens = tiny.loaded("llama"), TOKENS[:1]
    with mf.patched(model, mf.quantized(format="MXFP4", embeddings=True, head=True, cache=True)), torch.no_grad():
        generated = model.generate(tokens, max_new_tokens=6, do_sample=False, stop_at_eos=False, verbose=False)
        assert model(generated)[0, 4:-1].argmax(-1).equal(generated[0, 5:])


@pytest.mark.parametrize(("family", "count"), [("llama", 3 * 7), ("mixtral", 3 * (4 + 2 * 4))])
def test_a_remembering_format_rounds_each_matrix_once_for_all_conditions(family, count):
    model, calls = tiny.rehooked(family), []
    [format] = remembering([lambda weight: calls.append(1) or coarse(weight)], mf.Study(model, TEXTS).parts)
    mf.sweep(model, TEXTS, {name: mf.quantized(format=format, keep=name) for name in ("q_proj", "k_proj", "mlp")})
    assert len(calls) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "Q4_K_M"}, "gguf's Python package cannot"),
        ({"format": 4}, "Choose from Q4_0"),
        ({"format": "W4A16_G0"}, "not known"),
        ({"format": "Q4_0", "bits": 4}, "not both"),
        ({"format": "Q4_0", "inputs": "tensor", "calibration": TEXTS}, "leaves the inputs alone"),
        ({"format": {"mlp.down": "Q4_0"}}, "names no layer"),
        ({"format": {3: "Q4_0"}}, "module names"),
        ({"format": "W4A16"}, "groups of 128, which do not divide the 64 channels.*'W4A16_G64'"),
        ({"format": lambda weight: weight[0]}, r"shape \[64, 64\]"),
        ({"format": {"mlp": "Q4_0"}, "head": True}, "Name one"),
        ({"cache": "NF4"}, "token by token"),
        ({"cache": {"key": "Q4_0"}}, "not known"),
        ({"cache": "W4A16"}, "32 channels of the (keys|values)"),
        ({"keep_channels": {"q_proj": [64]}}, "0 to 63"),
    ],
)
def test_bad_formats_name_their_remedy(options, message):
    with pytest.raises(mf.InputError, match=message):
        logits(tiny.loaded("llama"), mf.quantized(**options))


@pytest.mark.parametrize(
    ("name", "module"), [("Q4_0", "gguf"), ("NF4", "torchao"), ("FP8", "compressed_tensors.quantization")]
)
def test_a_missing_library_names_the_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="'formats' extra"):
        mf.quantized(format=name)


@pytest.mark.real
@torch.no_grad()
def test_smollm2_has_the_divergences_that_plain_hugging_face_gives(shared):
    def four_bits(rows):
        return formats.rounded(rows.unflatten(1, (-1, 32)), bits=4).flatten(1)

    model = mf.load("HuggingFaceTB/SmolLM2-135M", device="cpu", prepend_bos=False)
    tokens = model.to_tokens(openings(model, shared, "test", 16))
    intact = model(tokens)
    cases = [({"format": "Q4_0"}, 16, 0.305), ({"cache": {"keys": four_bits}}, 8, 0.077)]
    for options, count, wanted in [*cases, ({"cache": {"values": four_bits}}, 8, 0.009)]:
        with mf.patched(model, mf.quantized(**options)):
            assert divergence(intact[:count], model(tokens[:count])) == pytest.approx(wanted, rel=0.06)


# Exports.


def exported(tool, rounding, model):
    """As a result of `quantization_damage` exports its recipe."""
    parts = backend_of(model)
    recipe = dict.fromkeys(layer.name for layer in parts.linear_layers())
    recipe |= {layer.name: format.name for layer, format in rounding._formats(parts).items()}
    sizes = {layer.name: math.prod(layer.shape) for layer in rounding.linear_layers(model)}
    return export(tool, recipe, model_type=parts.model_type, sizes=sizes)


def with_torchao(plain, config):
    quantize_(plain, config, filter_fn=None)


def with_compressed_tensors(plain, config):
    """The library's own wiring, with the ranges that llm-compressor's plain observer would give it."""
    ct.apply_quantization_config(plain, ct.QuantizationConfig.model_validate(json.loads(json.dumps(config))))
    for module in (module for module in plain.modules() if hasattr(module, "weight_scale")):
        groups, overall = module.weight.unflatten(1, (module.weight_scale.shape[1], -1)), None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.copy_(ct.utils.generate_gparam(groups.min(), groups.max()))
        args = module.quantization_scheme.weights
        found = ct.utils.calculate_qparams(groups.amin(-1), groups.amax(-1), args, overall)
        module.weight_scale.data, module.weight_zero_point.data = found


TOOLS = {"torchao": with_torchao, "compressed-tensors": with_compressed_tensors}


@pytest.fixture(scope="module")
def wide():
    plain, tokenizer = tiny.plain("llama", hidden_size=128, intermediate_size=128, head_dim=32, num_hidden_layers=2)
    return plain, mf.load(plain, tokenizer=tokenizer)


@torch.no_grad()
def assert_the_tool_agrees(tool, rounding, plain, model, tokens=MANY_TOKENS):
    real, intact = copy.deepcopy(plain), plain(tokens).logits
    TOOLS[tool](real, exported(tool, rounding, model))
    with mf.patched(model, rounding):
        ours = divergence(intact, model(tokens))
    assert ours > 0
    assert divergence(intact, real(tokens).logits) == pytest.approx(ours, rel=0.1)


LIBRARIES_OWN = [name for name in formats.NAMES if name != "int8"]


@pytest.mark.parametrize(
    ("tool", "name"), [(tool, name) for tool in TOOLS for name in LIBRARIES_OWN if tool in as_format(name).tools]
)
def test_the_real_tool_makes_each_format_with_our_divergence(tool, name, wide, monkeypatch):
    if (tool, name) == ("torchao", "FP8"):  # It wants bf16, and a GPU, though its arithmetic runs anywhere.
        monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda _: None)
        wide = (half := copy.deepcopy(wide[0]).bfloat16()), mf.load(half, tokenizer=wide[1].tokenizer)
    assert_the_tool_agrees(tool, mf.quantized(format=name, keep="0.mlp.down_proj"), *wide)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_real_tool_makes_a_mixed_recipe_with_our_divergence(tool, wide):
    recipe = {"self_attn": "W8A8", "0.mlp": "W4A16_G32", "down_proj": "W8A16", "1.self_attn.o_proj": None}
    assert_the_tool_agrees(tool, mf.quantized(format=recipe, head="W4A16"), *wide)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_plain_grid_is_exported_as_w8a8(tool):
    model = tiny.loaded("llama")
    assert exported(tool, mf.quantized(), model) == exported(tool, mf.quantized(format="W8A8"), model)


def test_the_ignore_list_holds_the_head_and_the_spared_layers():
    config = exported("compressed-tensors", mf.quantized(format="FP8", keep="2.mlp.down_proj"), tiny.loaded("llama"))
    assert config["ignore"] == ["lm_head", "model.layers.2.mlp.down_proj"]


def gemma3():
    tokenizer = tiny.decoder_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 16, **sizes}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    return tiny.randomise(transformers.Gemma3ForConditionalGeneration(config)), tokenizer


@pytest.mark.parametrize(
    ("build", "start", "tensor"),
    [(tiny.t5, "encoder.block.", r"enc\.blk"), (gemma3, "model.language_model.layers.", "blk")],
)
def test_exports_use_the_names_of_the_whole_checkpoint(build, start, tensor):
    plain, tokenizer = build()
    model, wanted = mf.load(plain, tokenizer=tokenizer), [n for n in block_linears(plain) if n.startswith(start)]
    rounding = mf.quantized(format="W8A8")
    assert exported("compressed-tensors", rounding, model)["config_groups"]["group_0"]["targets"] == wanted
    assert list(exported("torchao", rounding, model).fqn_to_config) == wanted
    assert f"'^{tensor}" in exported("llama.cpp", mf.quantized(format="Q4_0"), model)


def type_of(tensor, command):
    """As llama-quantize reads its flags: the first pattern that is found in the name wins."""
    words = shlex.split(command)
    assert "--pure" not in words
    rules = [words[index + 1].split("=") for index, word in enumerate(words) if word == "--tensor-type"]
    return next((kind for pattern, kind in rules if re.search(pattern, tensor)), words[-1].lower())


def test_the_llama_cpp_command_gives_each_tensor_its_type():
    plain, tokenizer = tiny.plain("llama", num_hidden_layers=12)
    recipe = {"layers": "Q4_0", "layers.1.mlp.down_proj": "Q8_0", "layers.1.self_attn.q_proj": None, "o_proj": "Q5_0"}
    command = exported("llama.cpp", mf.quantized(format=recipe), mf.load(plain, tokenizer=tokenizer))
    wanted = {"blk.1.ffn_down": "q8_0", "blk.11.ffn_down": "q4_0", "blk.1.attn_q": "f16", "blk.1.attn_k": "q4_0"}
    wanted |= {"blk.3.attn_output": "q5_0", "output": "q8_0", "token_embd": "q8_0"}
    assert {name: type_of(f"{name}.weight", command) for name in wanted} == wanted


@pytest.mark.parametrize("family", [*tiny.DECODERS, "phi3", "bert", "roberta", "distilbert"])
def test_gguf_has_a_name_for_every_layer(family):
    command = exported("llama.cpp", mf.quantized(format="Q4_0"), tiny.loaded(family))
    assert type_of("blk.2.ffn_down.weight", command) == type_of("blk.0.attn_output.weight", command) == "q4_0"


@pytest.mark.parametrize(
    ("family", "options", "tool", "message"),
    [
        ("llama", {"format": "FP8", "keep": "1.self_attn.k_proj"}, "compressed-tensors", "vLLM fuses"),
        ("llama", {"format": {"gate_proj": "FP8", "up_proj": "W8A8"}}, "compressed-tensors", "vLLM fuses"),
        ("llama", {"format": "Q4_0"}, "torchao", "cannot make Q4_0.*Export it to llama.cpp"),
        ("llama", {"format": "MXFP4"}, "compressed-tensors", "cannot make MXFP4, only .*MXFP4A16"),
        ("llama", {"format": coarse}, "llama.cpp", "cannot make coarse"),
        ("llama", {"bits": 4}, "torchao", "cannot make int4"),
        ("llama", {"format": {}}, "torchao", "nothing to export"),
        ("llama", {}, "vllm", "not known"),
        ("gpt2", {"format": "W8A8"}, "compressed-tensors", "Conv1D"),
        ("gpt2", {"head": "Q4_0"}, "llama.cpp", "knows no layer lm_head in the blocks"),
    ],
)
def test_what_a_tool_would_get_wrong_is_refused(family, options, tool, message):
    with pytest.raises(mf.InputError, match=message):
        exported(tool, mf.quantized(**options), tiny.loaded(family))


def test_experts_go_to_llama_cpp_only():
    recipe = {"model.layers.0.mlp.experts.gate_up_proj": "Q4_0", "model.layers.0.mlp.experts.down_proj": "Q5_0"}
    command = export("llama.cpp", recipe, model_type="qwen3_moe", sizes={})
    kinds = [type_of(f"blk.0.ffn_{part}_exps.weight", command) for part in ("gate", "up", "gate_up", "down")]
    assert kinds == ["q4_0", "q4_0", "q4_0", "q5_0"]
    with pytest.raises(mf.InputError, match="keep='experts'"):
        export("compressed-tensors", dict.fromkeys(recipe, "FP8"), model_type="qwen3_moe", sizes={})


def test_an_architecture_that_llama_cpp_lacks_is_refused():
    with pytest.raises(mf.InputError, match="'vit'"):
        export("llama.cpp", {"layers.0.mlp.fc1": "Q4_0"}, model_type="vit", sizes={})
