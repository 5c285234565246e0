"""`mf.quantized`, against a slow quantiser of plain Hugging Face models, and against torch's own."""

import copy
import pickle
import warnings
import weakref
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import cpu_offload
from PIL import Image
from torch import nn
from transformers.pytorch_utils import Conv1D

import mechfourier as mf
from mechfourier.engine import check
from mechfourier.interventions.quantization.formats import rounded
from mechfourier.interventions.quantization.rounding import Rounder, hartley
from mechfourier.models.backends import backend_of
from mechfourier.models.record import suspended
from tests import tiny

TEXTS = [text[:70] for text in tiny.texts(3)]
CALIBRATION = [text[: 40 + 20 * row] for row, text in enumerate(mf.sample_texts()[3:6])]
TOKENS = torch.randint(5, 60, (6, 5), generator=torch.Generator().manual_seed(0))


def block_linears(plain):
    kinds = (nn.Linear, Conv1D)
    return {
        name: m for name, m in plain.named_modules() if isinstance(m, kinds) and any(map(str.isdigit, name.split(".")))
    }


def matrix(module):
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def inputs_seen(plain, tokenizer):
    """Every input of each layer on the calibration texts, run one by one."""
    seen = {module: [] for module in block_linears(plain).values()}
    hooks = [m.register_forward_pre_hook(lambda m, args: seen[m].append(args[0].flatten(0, -2))) for m in seen]
    for text in CALIBRATION:
        plain(torch.tensor([tokenizer.encode(text, add_special_tokens=tokenizer.cls_token is not None)]))
    for hook in hooks:
        hook.remove()
    return {module: torch.cat(parts) for module, parts in seen.items()}


@torch.no_grad()
def slow_quantiser(
    plain, tokenizer, bits=8, inputs="token", input_bits=None, smooth=False, rotate=False, keep_channels=0, keep=()
):
    """A copy of the model whose layers multiply integers, with a dense matrix for the rotation."""
    plain, top, input_top = copy.deepcopy(plain), 2 ** (bits - 1) - 1, 2 ** ((input_bits or 8) - 1) - 1
    seen = inputs_seen(plain, tokenizer)

    def replace(name, module):
        weight, ranges = matrix(module), seen[module].abs().amax(0)
        is_kept = ranges > ranges.sort(descending=True).values[keep_channels]
        width, divisors = len(ranges), 1
        if smooth and not name.endswith(("c_proj", "o_proj", "out_proj", "fc_out", "down_proj", "output.dense")):
            together = [matrix(other) for other in seen if seen[other].equal(seen[module])]
            divisors = (ranges / torch.cat(together).abs().amax(0)).sqrt()
        turn = torch.eye(width, dtype=weight.dtype)
        if rotate:
            angles = 2 * torch.pi * torch.outer(*[torch.arange(width).double()] * 2) / width
            signs = torch.randint(2, [width, 1], generator=torch.Generator().manual_seed(0)) * 2 - 1
            turn = (signs * (angles.cos() + angles.sin()) / width**0.5).to(weight.dtype)
        rest = (weight * ~is_kept * divisors) @ turn
        weight_step = rest.abs().amax(1) / top
        integers = (rest / weight_step[:, None]).round()
        limit = (seen[module] * ~is_kept / divisors @ turn).abs().max()

        def forward(whole):
            x, step = whole * ~is_kept / divisors @ turn, 1
            if inputs is not None:
                step = (limit if inputs == "tensor" else x.abs().amax(-1, keepdim=True)) / input_top
                x = (x / step).round().clamp(-input_top, input_top)
            x = x @ turn.T * ~is_kept @ turn if keep_channels else x  # A rotation leaks noise into the kept channels.
            output = x @ integers.T * step * weight_step + whole[..., is_kept] @ weight[:, is_kept].T
            return output if module.bias is None else output + module.bias

        module.forward = forward

    for name, module in block_linears(plain).items():
        if name not in keep:
            replace(name, module)
    return plain


@torch.no_grad()
def logits(model, *interventions):
    if hasattr(model, "hook_dict"):
        with mf.patched(model, *interventions):
            return model(TOKENS)
    return model(TOKENS).logits


@cache
def in_double_precision(family):
    """In fp32, a smoothed or rotated weight on the edge of a step could fall either way, and change every token."""
    plain, tokenizer = tiny.plain(family)
    return plain.double(), mf.load(plain, tokenizer=tokenizer)


def assert_rounds_alike(ours, theirs, intact):
    """A value that lies on the edge of a step may fall either way, so a few tokens may differ."""
    assert (ours - theirs).norm(dim=-1).median() < 0.01 * (theirs - intact).norm(dim=-1).median()


@pytest.mark.parametrize("family", ["gpt2", "gptj", "gpt_neox", "phi", "phi3", "llama", "opt", "bert", "distilbert"])
def test_every_layer_of_every_family_is_rounded_under_its_hugging_face_name(family):
    plain, model = tiny.pair(family)
    names = list(block_linears(plain))
    assert sorted(layer.name for layer in backend_of(model).linear_layers()) == sorted(names)
    options = {"bits": 5, "inputs": "tensor", "input_bits": 5, "keep": names[::5]}
    ours = logits(model, mf.quantized(calibration=CALIBRATION, **options))
    assert_rounds_alike(ours, logits(slow_quantiser(plain, model.tokenizer, **options)), logits(plain))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 3, "inputs": None},
        {"bits": 4},
        {"bits": 4, "inputs": "tensor", "input_bits": 4},
        {"bits": 4, "inputs": None, "rotate": True},
        {"bits": 5, "keep_channels": 3},
        {"bits": 5, "inputs": "tensor", "smooth": True},
        {"bits": 5, "inputs": "tensor", "rotate": True, "smooth": True, "keep_channels": 3},
    ],
    ids=str,
)
def test_each_scheme_is_the_slow_quantisers(options):
    plain, model = in_double_precision("gpt2")
    ours = logits(model, mf.quantized(calibration=CALIBRATION, **options))
    assert_rounds_alike(ours, logits(slow_quantiser(plain, model.tokenizer, **options)), logits(plain))


@pytest.mark.parametrize("family", ["llama", "gptj", "bert"])
def test_smoothing_gives_the_layers_that_read_a_norm_one_scale_and_the_rest_none(family):
    plain, model = in_double_precision(family)
    options = {"bits": 4, "input_bits": 4, "smooth": True, "keep": [n for n in block_linears(plain) if "1.mlp" in n]}
    ours = logits(model, mf.quantized(calibration=CALIBRATION, **options))
    assert_rounds_alike(ours, logits(slow_quantiser(plain, model.tokenizer, **options)), logits(plain))


def test_named_channels_stay_exact_and_set_no_scale():
    plain, tokenizer = tiny.plain("llama")
    weight = plain.model.layers[1].mlp.down_proj.weight.data
    weight[:, 5] *= 50
    ours = mf.quantized(format={"1.mlp.down_proj": "Q4_0"}, keep_channels={"down_proj": [5]})
    ours, intact, column = logits(mf.load(plain, tokenizer=tokenizer), ours), logits(plain), weight[:, 5].clone()
    weight[:, 5] = 0
    weight[:] = mf.interventions.as_format("Q4_0").weights(weight)
    weight[:, 5] = column
    assert_rounds_alike(ours, logits(plain), intact)


class TorchInt8(nn.Module):
    """A linear layer as torch quantises it, with its observers, its int8 tensors and its integer product."""

    def __init__(self, module, calibration):
        from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

        super().__init__()
        grid = {"dtype": torch.qint8, "quant_min": -127, "quant_max": 127}
        weights = PerChannelMinMaxObserver(qscheme=torch.per_channel_symmetric, **grid)
        inputs = MinMaxObserver(qscheme=torch.per_tensor_symmetric, **grid)
        weights(matrix(module)), inputs(calibration)
        self.steps, zeros = weights.calculate_qparams()
        self.step, self.bias = float(inputs.calculate_qparams()[0]), 0 if module.bias is None else module.bias.data
        self.integers = torch.quantize_per_channel(matrix(module), self.steps, zeros, 0, torch.qint8).int_repr()

    def forward(self, x):
        integers = torch.quantize_per_tensor(x, self.step, 0, torch.qint8).int_repr().clamp(min=-127)
        product = integers.flatten(0, -2).int() @ self.integers.T.int()
        return (product * self.step * self.steps + self.bias).unflatten(0, x.shape[:-1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_one_layer_and_one_model_agree_with_torchs_own_int8():
    plain, model = tiny.pair("llama")
    real = copy.deepcopy(plain)
    seen = inputs_seen(real, model.tokenizer)
    for name, module in block_linears(real).items():
        real.set_submodule(name, TorchInt8(module, seen[module]))

    x, layer = seen[module], plain.get_submodule("model.layers.1.mlp.down_proj")
    ours = rounded(x, x.abs().max(), bits=8) @ rounded(layer.weight, bits=8).T
    assert_rounds_alike(ours, TorchInt8(layer, x)(x), layer(x))
    ours = logits(model, mf.quantized(inputs="tensor", calibration=CALIBRATION))
    assert_rounds_alike(ours, logits(real), logits(plain))


@pytest.mark.parametrize("bits", [2, 3, 8, 12])
def test_rounding_gives_the_nearest_point_of_a_symmetric_grid(bits):
    x = torch.randn(4, 5000, generator=torch.Generator().manual_seed(bits), dtype=torch.float64)
    x[0] = 0
    steps, result = x.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1), rounded(x, bits=bits)
    assert ((result - x).abs() <= steps / 2 + 1e-12).all()
    assert all(len(row.unique()) <= 2**bits - 1 for row in result)
    torch.testing.assert_close(rounded(result, bits=bits), result)
    torch.testing.assert_close(rounded(-x, bits=bits), -result)
    assert rounded(x, torch.tensor(0.5), bits=bits).abs().max() == pytest.approx(0.5)


@pytest.mark.parametrize("width", [1, 7, 96])
def test_the_rotation_is_orthogonal_and_spreads_every_channel(width):
    turn = hartley(torch.eye(width))
    torch.testing.assert_close(turn @ turn.T, torch.eye(width))
    assert turn.abs().max() <= (2 / width) ** 0.5 + 1e-6


def test_with_many_bits_no_repair_changes_the_model():
    model = tiny.loaded("llama")
    fine = mf.quantized(bits=24, smooth=0.8, rotate=True, keep_channels=2, calibration=CALIBRATION)
    torch.testing.assert_close(logits(model, fine), logits(model), atol=1e-4, rtol=0)


def test_inputs_may_have_a_width_of_their_own():
    model = tiny.loaded("llama")
    weights_alone = logits(model, mf.quantized(bits=4, inputs=None))
    torch.testing.assert_close(logits(model, mf.quantized(bits=4, input_bits=24)), weights_alone, atol=1e-4, rtol=0)


def state_of(model):
    modules = backend_of(model).modules
    return [
        (set(vars(m)) & {"forward", "_call_impl"}, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules
    ]


def test_the_users_weights_never_change_and_an_exception_leaves_nothing_behind():
    plain, model = tiny.pair("gpt2")
    before, theirs, state = logits(model), logits(plain), state_of(model)
    weights = copy.deepcopy(model.state_dict())

    def interrupt(x, hook):
        assert torch.equal(logits(plain), theirs)
        assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        logits(model, mf.quantized(bits=3), ("blocks.1.mlp.hook_post", interrupt))
    with pytest.raises(mf.InputError):
        logits(model, mf.quantized(bits=3), mf.quantized(keep="nothing"))
    assert state_of(model) == state
    assert torch.equal(logits(model), before)


def test_blocks_nest_in_order_and_suspension_reaches_them_all():
    model = tiny.loaded("llama")
    coarse, fine = mf.quantized(bits=3, inputs=None), mf.quantized(bits=6, inputs=None)
    twice, _ = tiny.plain("llama")
    for module in block_linears(twice).values():
        module.weight.data = rounded(rounded(module.weight.data, bits=6), bits=3)
    intact, once = logits(model), logits(model, fine)
    with mf.patched(model, fine):
        assert_rounds_alike(logits(model, coarse), logits(twice), logits(tiny.loaded("llama"), fine, fine))
        assert torch.equal(logits(model), once)
        with suspended(backend_of(model)):
            assert torch.equal(logits(model), intact)
    halves = [mf.quantized(bits=3, only="mlp"), mf.quantized(bits=3, keep="mlp")]
    assert torch.equal(logits(model, *halves), logits(model, mf.quantized(bits=3)))


def test_edits_and_hooks_act_on_a_layers_input_before_it_is_rounded_and_on_its_output_after():
    plain, model = tiny.pair("llama")
    slow = slow_quantiser(plain, model.tokenizer, bits=4)
    block = slow.model.layers[1]
    block.mlp.down_proj.register_forward_pre_hook(lambda _, args: args[0].clamp(max=0.1))
    block.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0].clamp(min=-0.1))
    block.self_attn.v_proj.register_forward_hook(lambda _, args, output: 2 * output)
    block.mlp.register_forward_hook(lambda _, args, output: -output)
    others = [
        mf.Intervention(lambda x: x.clamp(max=0.1), sites="neuron", layers=1, positions="all"),
        mf.Intervention(torch.neg, sites="mlp", layers=1, positions="all"),
        ("blocks.1.attn.hook_z", lambda x, hook: x.clamp(min=-0.1)),
        ("blocks.1.attn.hook_v", lambda x, hook: 2 * x),
    ]
    for steps in ([mf.quantized(bits=4), *others], [*others, mf.quantized(bits=4)]):
        assert_rounds_alike(logits(model, *steps), logits(slow), logits(model, *others))


@pytest.mark.parametrize("data", [TEXTS, tiny.problems(6)], ids=["texts", "problems"])
def test_a_sweep_gives_what_each_condition_gives_alone_on_the_plain_path(data):
    model = tiny.loaded("gpt2")
    conditions = {
        "all": [mf.quantized(bits=3, inputs="tensor", calibration=data[:2])],
        "late": [mf.quantized(bits=2, layers=2)],
        "after an edit": [mf.zero_dims([3], layers=0), mf.quantized(bits=2, only="h.1.mlp")],
        "with a filter": [mf.quantized(bits=3), mf.high_pass(positions="all", layers=1)],
    }
    table = mf.sweep(model, data, conditions, controls=1).table.set_index("condition")
    for name, steps in conditions.items():
        with mf.options(fast=False), mf.patched(model, steps):
            damage = mf.evaluate(model, data).loss - table["loss"]["intact"]
        assert table["damage"][name] == pytest.approx(damage, rel=0.05)
    assert table["p_value"].isna().tolist() == [True, True, True, False, False]


def test_a_late_layer_skips_the_blocks_before_it(monkeypatch):
    model, calls = tiny.loaded("distilbert"), []
    conditions = {bits: mf.quantized(bits=bits, layers=2) for bits in (2, 3, 4)}
    first = model.original_model.distilbert.transformer.layer[0]
    monkeypatch.setattr(first, "forward", lambda *a, run=first.forward, **k: calls.append(1) or run(*a, **k))
    mf.sweep(model, TEXTS, conditions)
    assert len(calls) == 2  # The intact model, and the check of the shortcut.


def test_the_check_of_the_shortcuts_allows_for_noise_as_large_as_the_roundings_own(monkeypatch):
    model, generator = tiny.loaded("gpt2"), torch.Generator().manual_seed(0)
    # Each pass rounds in its own way, as those of a real model do when their last bits differ.
    monkeypatch.setattr(Rounder, "inputs", lambda _, x: x + 0.05 * torch.randn(x.shape, generator=generator))
    with warnings.catch_warnings(action="error", category=mf.MechFourierWarning):
        mf.sweep(model, TEXTS, {"late": mf.quantized(layers=2)})
    monkeypatch.setattr(check, "_NOISE_MARGIN", 0.5)
    with pytest.warns(mf.MechFourierWarning, match="run plainly"):
        mf.sweep(model, TEXTS, {"late": mf.quantized(layers=2)})


def test_generated_tokens_are_rounded_too():
    plain, model = tiny.pair("llama")
    slow = slow_quantiser(plain, model.tokenizer, bits=2, inputs=None)
    options = {"max_new_tokens": 3, "do_sample": False}
    with mf.patched(model, mf.quantized(bits=2, inputs=None)):
        ours = model.generate(TOKENS[:1], stop_at_eos=False, verbose=False, **options)
    assert (
        ours.tolist() == slow.generate(TOKENS[:1], **options).tolist() != plain.generate(TOKENS[:1], **options).tolist()
    )


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="a HookedTransformer's q, k and v are copies that each pass makes anew")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_block_rounds_each_weight_once_and_again_only_if_it_changes(family, monkeypatch):
    plain, tokenizer = tiny.plain(family)
    model, calls, coarse = mf.load(plain, tokenizer=tokenizer), [], mf.quantized(bits=3, inputs=None)
    layers = backend_of(model).linear_layers()
    monkeypatch.setattr(Rounder, "weights", lambda *a, usual=Rounder.weights, **k: calls.append(1) or usual(*a, **k))
    with mf.patched(model, coarse), torch.no_grad():
        model.generate(TOKENS[:1], max_new_tokens=4, stop_at_eos=False, verbose=False)
        before, count = model(TOKENS), sum(len(layer.products) for layer in layers)
        assert len(calls) == count
        layers[-1].products[0].module.weight.neg_()
        after = model(TOKENS)
        assert len(calls) == count + 1
    assert not torch.equal(before, after)
    assert torch.equal(after, logits(model, coarse))


def test_without_room_no_rounded_weight_is_held(monkeypatch):
    model, made = tiny.loaded("llama"), []
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))

    def noted(rounder, weight, product, usual=Rounder.weights):
        made.append(weakref.ref(result := usual(rounder, weight)))
        return result

    monkeypatch.setattr(Rounder, "weights", noted)
    with mf.patched(model, mf.quantized()), torch.no_grad():
        model(TOKENS)
        assert [own() for own in made] == [None] * 21


@torch.no_grad()
def test_a_weight_that_is_changed_inside_the_block_is_rounded_again():
    plain, tokenizer = tiny.plain("llama")
    model = mf.load(plain, tokenizer=tokenizer)
    with mf.patched(model, mf.quantized(inputs=None)):
        before = model(TOKENS)
        for weight in model.blocks[1].mlp.parameters():
            weight.data[..., 5] = 2
        after = model(TOKENS)
    with mf.patched(model, mf.quantized(inputs=None)):
        assert torch.equal(after, model(TOKENS))
    assert not torch.allclose(before, after, atol=1e-2)


@torch.no_grad()
def test_a_removed_weight_is_rounded_as_in_a_model_that_lacks_it():
    plain, tokenizer = tiny.planted_super_weight(row=17, column=5)
    tokens = torch.tensor([tokenizer.encode("Total of 3 and 4")])
    with mf.patched(mf.load(plain, tokenizer=tokenizer), mf.zero_weights([(1, 17, 5)]), mf.quantized(bits=4)) as model:
        ours = model(tokens)
    plain.model.layers[1].mlp.down_proj.weight[17, 5] = 0
    with mf.patched(mf.load(plain, tokenizer=tokenizer), mf.quantized(bits=4)) as model:
        torch.testing.assert_close(ours, model(tokens), atol=1e-4, rtol=1e-4)


def test_without_labels_the_score_is_the_divergence_from_full_precision():
    plain, processor = tiny.vit()
    model = mf.load(plain, tokenizer=processor)
    images = tiny_images()
    losses = []
    for bits in (3, 8):
        with mf.patched(model, mf.quantized(bits=bits, inputs="tensor", calibration=images)):
            losses.append(mf.evaluate(model, images).loss)
    assert losses[0] > 100 * losses[1] > 0


def tiny_images():
    pixels = torch.randint(256, (4, 16, 16, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return [Image.fromarray(image.numpy()) for image in pixels]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_calibration_is_of_the_bare_model_unless_its_ranges_are_given(family):
    model, edit = tiny.loaded(family), mf.zero_dims(range(20))
    on_texts = mf.quantized(bits=5, inputs="tensor", calibration=iter(CALIBRATION))
    on_ranges = mf.quantized(bits=5, inputs="tensor", calibration=mf.outliers.channel_ranges(model, CALIBRATION))
    assert torch.equal(logits(model, edit, on_texts), logits(model, on_texts, edit))
    assert torch.equal(logits(model, on_texts), logits(model, on_ranges))
    with mf.patched(model, edit):
        under_edit = mf.quantized(bits=5, inputs="tensor", calibration=mf.outliers.channel_ranges(model, CALIBRATION))
    assert not torch.equal(logits(model, edit, under_edit), logits(model, edit, on_texts))
    with pytest.raises(mf.InputError, match="do not fit"):
        logits(tiny.loaded("bert"), on_ranges)


def test_a_backward_pass_is_refused_only_if_it_goes_through_rounding():
    model = mf.load(tiny.plain("gpt2")[0], tokenizer=tiny.decoder_tokenizer())
    last = [weight for name, weight in model.blocks[2].named_parameters() if "mlp" in name]
    with mf.patched(model, mf.quantized(layers=[0, 1])):
        with pytest.raises(mf.MechFourierError, match="Rounding has no gradient"):
            model(TOKENS).sum().backward()
        assert all(gradient.any() for gradient in torch.autograd.grad(model(TOKENS).square().sum(), last))


def test_it_is_a_frozen_value_that_pickles_and_says_how_it_differs():
    changes = [{"bits": 4}, {"input_bits": 4}, {"inputs": None}, {"rotate": True}, {"rotate": True, "seed": 1}]
    changes += [{"keep": "q_proj"}, {"only": "q_proj"}, {"layers": 1}, {}]
    for calibration in (CALIBRATION, TEXTS, Path("a.txt"), Path("b.txt")):
        needing = [{"inputs": "tensor"}, {"smooth": True}, {"smooth": 0.8}, {"keep_channels": 1}]
        changes += [{"calibration": calibration, **change} for change in needing]
    values = [mf.quantized(**change) for change in changes]
    assert len(set(map(repr, values))) == len(set(values)) == len(changes)
    assert pickle.loads(pickle.dumps(values)) == values
    with pytest.raises(AttributeError):
        values[0].keep = ()
    with pytest.raises(mf.InputError, match=r"mf\.patched"):
        values[0].hooks(tiny.loaded("gpt2"))


def test_names_match_whole_parts_and_the_head_may_be_listed():
    plain, tokenizer = tiny.plain("llama", num_hidden_layers=12)
    model = mf.load(plain, tokenizer=tokenizer)
    assert torch.equal(logits(model, mf.quantized(only="layers.1")), logits(model, mf.quantized(layers=1)))
    model = tiny.loaded("gpt2")
    every = mf.outliers.channel_ranges(model, TEXTS).table["module"]
    assert torch.equal(logits(model, mf.quantized(bits=2, keep=every)), logits(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1}, "at least 2"),
        ({"bits": 64}, "limit is 32"),
        ({"inputs": "channel"}, "not known"),
        ({"inputs": None, "input_bits": 8}, "would do nothing"),
        ({"inputs": "tensor"}, "calibration="),
        ({"inputs": "tensor", "calibration": []}, "empty"),
        ({"inputs": "tensor", "calibration": "one text"}, "one string"),
        ({"smooth": float("nan")}, "from 0 to 1"),
        ({"rotate": "yes"}, "not known"),
        ({"keep": [11]}, "module names"),
        ({"keep": "transformer.h.1.mlp.down_proj"}, r"nearest names are transformer\.h\.1\.mlp\.c_proj"),
        ({"only": []}, "empty"),
        ({"layers": 3}, "0 to 2"),
        ({"keep_channels": 64, "calibration": TEXTS}, "nothing to round"),
    ],
)
def test_bad_options_name_their_remedy(options, message):
    with pytest.raises(mf.InputError, match=message):
        logits(tiny.loaded("gpt2"), mf.quantized(**options))


def test_a_layer_that_would_be_missed_is_an_error():
    with pytest.raises(mf.InputError, match="folded"):
        logits(tiny.folded("gpt2"), mf.quantized())
    model = mf.load(tiny.plain("gpt2")[0], tokenizer=tiny.decoder_tokenizer())
    with mf.patched(model, mf.quantized()):
        model.set_use_attn_result(True)
        with pytest.raises(mf.InputError, match="use_attn_result"):
            model(TOKENS)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_each_expert_is_rounded_with_its_inputs_and_the_router_is_not(family):
    plain, model = tiny.pair(family)
    if not hasattr(model, "original_model"):
        with pytest.raises(mf.InputError, match="on TransformerLens 4"):
            logits(model, mf.quantized())
        return
    slow = slow_quantiser(plain, model.tokenizer, bits=4, input_bits=4)
    assert_rounds_alike(logits(model, mf.quantized(bits=4, input_bits=4, keep="mlp")), logits(slow), logits(plain))
    slow.set_experts_implementation("batched_mm")
    for experts in (block.mlp.experts for block in slow.model.layers):
        for weight in (experts.gate_up_proj, experts.down_proj):
            rows = weight.mT if family == "gpt_oss" else weight
            rows.copy_(rounded(rows, bits=4))
        experts.register_forward_pre_hook(lambda _, args: (rounded(args[0], bits=4), *args[1:]))
        experts._apply_gate = lambda x, usual=experts._apply_gate: rounded(usual(x), bits=4)
    assert_rounds_alike(logits(model, mf.quantized(bits=4, input_bits=4)), logits(slow), logits(plain))


def test_weights_that_are_no_linear_layer_are_refused_unless_they_are_kept():
    model = tiny.rehooked("llama")
    model.original_model.model.layers[1].mlp.mixing = nn.Parameter(torch.eye(2))
    with pytest.raises(mf.InputError, match=r"add \['1.mlp'\] to keep="):
        logits(model, mf.quantized())
    assert logits(model, mf.quantized(keep="1.mlp")).equal(logits(tiny.rehooked("llama"), mf.quantized(keep="1.mlp")))


def test_a_model_that_was_built_in_transformer_lens_is_rounded():
    model, tokens = tiny.toy(), TOKENS[:, :3] % 11
    assert len(backend_of(model).linear_layers()) == 12
    errors = []
    for bits in (4, 12):
        with torch.no_grad(), mf.patched(model, mf.quantized(bits=bits)):
            rounded_logits = model(tokens)
        errors.append((rounded_logits - model(tokens)).norm().item())
    assert 100 < errors[0] / errors[1] < 1000  # The steps are 292 times as fine.


def test_half_precision_and_offloaded_weights_are_rounded_like_any():
    plain, tokenizer = tiny.plain("llama")
    coarse = mf.quantized(bits=3, inputs=None, keep_channels=1, calibration=CALIBRATION)
    wanted, intact = logits(tiny.loaded("llama"), coarse), logits(plain)
    half = logits(mf.load(plain, tokenizer=tokenizer, dtype="float16"), coarse)
    assert half.dtype == torch.float16
    assert (half - wanted).norm() < 0.3 * (wanted - intact).norm()
    offloaded = mf.load(cpu_offload(plain, torch.device("cpu")), tokenizer=tokenizer)
    assert_rounds_alike(logits(offloaded, coarse), wanted, intact)


def openings(model, shared, split, count=8):
    lines = (shared / f"data/wikitext2/{split}.raw.txt").read_text(encoding="utf-8").splitlines()
    long = [line.strip() for line in lines if len(line) > 500][:count]
    return [model.tokenizer.decode(model.tokenizer.encode(line, add_special_tokens=False)[:64]) for line in long]


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "wanted", "tolerances"),
    [
        ("openai-community/gpt2", [4.397, 4.538, 4.413], [0.002, 0.05, 0.05]),
        # Rounded inputs amplify the last bits: with one scale for each tensor, `slow_quantiser` gives 4.86 to 4.95.
        ("HuggingFaceTB/SmolLM2-135M", [3.893, 4.895, 4.235], [0.002, 0.15, 0.05]),
    ],
)
def test_real_models_have_the_losses_that_plain_hugging_face_gives_in_int8(name, wanted, tolerances, shared):
    model = mf.load(name, device="cpu", prepend_bos=False)

    ranges = mf.outliers.channel_ranges(model, openings(model, shared, "valid"))
    schemes = [{"inputs": None}, {"inputs": "tensor"}, {"inputs": "token"}]
    for options, loss, tolerance in zip(schemes, wanted, tolerances, strict=True):
        with mf.patched(model, mf.quantized(calibration=ranges, **options)):
            assert mf.evaluate(model, openings(model, shared, "test")).loss == pytest.approx(loss, abs=tolerance)
