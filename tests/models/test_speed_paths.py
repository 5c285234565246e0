"""The faster ways to run a pass give what plain Hugging Face gives, do less work, and leave the model as it was."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mechfourier as mf
from mechfourier.engine.samples import Samples
from mechfourier.engine.shortcuts import padded_batches, plan_for
from mechfourier.models import forward, products
from mechfourier.models.backends import backend_of
from mechfourier.models.backends.parts import unwrapped
from mechfourier.models.layout import Pass
from tests import tiny

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


class Operations(TorchDispatchMode):
    """The name and the output's shape of every operation that torch runs."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.append((function.overloadpacket.__name__, tuple(getattr(result, "shape", ()))))
        return result

    def shapes(self, *names):
        return [shape for name, shape in self.seen if name in names]


@pytest.fixture
def on_onednn(monkeypatch):
    """As on a processor where it is the faster, whichever this one is."""
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    monkeypatch.setattr(products, "_IS_EXACT", {})


def last_states(plain, model, texts):
    rows = [model.tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    return torch.stack([plain.base_model(row).last_hidden_state[0, -1] for row in rows]).detach()


def read_last(model, texts):
    if backend_of(model).post_norm:
        return mf.activations(model, texts, layers=2)["resid", 2]
    return mf.activations(model, texts, sites="ln_final")["ln_final"]


@pytest.mark.parametrize(
    ("processor", "wanted"),
    [
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 26\nmodel name\t: AMD EPYC 9R45", True),
        ("AMD64 Family 26 Model 68 Stepping 0, AuthenticAMD", True),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel name\t: AMD EPYC", False),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 26\nmodel name\t: AMD Ryzen AI 9 HX 370", False),
        ("vendor_id\t: GenuineIntel\ncpu family\t: 6", False),
        ("", False),
    ],
)
def test_the_product_goes_by_the_processor(processor, wanted):
    assert products.outgrows_mkl(processor) is wanted


@needs_onednn
@pytest.mark.usefixtures("on_onednn")
@pytest.mark.parametrize("own_hooks", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_every_linear_layer_runs_on_onednn_unless_shortcuts_are_off(family, own_hooks):
    (plain, model), texts = tiny.pair(family), tiny.texts(3)
    model = tiny.rehooked(family) if own_hooks else model
    with Operations() as fast:
        ours = read_last(model, texts)
    with Operations() as slow, mf.options(fast=False):
        read_last(model, texts)
    assert len(fast.shapes("_linear_pointwise")) >= 8
    assert all(min(shape) < 16 for shape in fast.shapes("mm", "addmm"))
    assert not slow.shapes("_linear_pointwise")
    torch.testing.assert_close(ours, last_states(plain, model, texts), atol=1e-4, rtol=1e-4)


@needs_onednn
@pytest.mark.usefixtures("on_onednn")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_gradients_on_onednn_are_the_defaults_also_with_checkpointing(family):
    wanted, _ = tiny.plain(family, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    ours, tokens = copy.deepcopy(wanted).train(), torch.arange(64).view(2, 32)
    ours.gradient_checkpointing_enable()
    wanted(tokens, labels=tokens).loss.backward()
    with Operations() as run, products.fastest_products(ours.device, ours.dtype, 64, tiny.WIDTH):
        ours(tokens, labels=tokens).loss.backward()
    assert all(min(shape) < 16 for shape in run.shapes("mm", "addmm"))
    for weight, other in zip(ours.parameters(), wanted.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, other.grad, atol=1e-5, rtol=1e-4)


@needs_onednn
@pytest.mark.usefixtures("on_onednn")
def test_training_runs_on_onednn_and_learns_the_same(tmp_path):
    for part in tiny.plain("gpt2"):
        part.save_pretrained(tmp_path / "base")
    task, settings = mf.addition(operands=range(8)), {"model": tmp_path / "base", "steps": 2, "batch_size": 16}
    with Operations() as run:
        ours = mf.train(tmp_path / "fast", task, device="cpu", **settings).scores
    with mf.options(fast=False):
        wanted = mf.train(tmp_path / "plain", task, device="cpu", **settings).scores
    assert run.shapes("_linear_pointwise")
    assert ours["loss"].to_numpy() == pytest.approx(wanted["loss"].to_numpy(), rel=1e-4)


@needs_onednn
@pytest.mark.usefixtures("on_onednn")
@pytest.mark.parametrize("own_hooks", [False, True])
def test_gelu_runs_inside_the_product_unless_an_edit_is_there(own_hooks):
    model, texts = tiny.rehooked("gpt2") if own_hooks else tiny.loaded("gpt2"), tiny.texts(3)
    with Operations() as run:
        intact = read_last(model, texts)
    if own_hooks or not tiny.ON_VERSION_3:
        assert len(run.shapes("gelu")) == 2  # The check of the first row, and the last block.
    halved = mf.Intervention(lambda x: x / 2, sites="neuron", positions="all")
    for edit in (halved, mf.quantized(bits=4, inputs=None, only="c_fc")):
        with mf.patched(model, edit):
            ours = read_last(model, texts)
            with mf.options(fast=False):
                torch.testing.assert_close(ours, read_last(model, texts), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(ours, intact, atol=1e-3)


@needs_onednn
@pytest.mark.usefixtures("on_onednn")
@pytest.mark.skipif(tiny.ON_VERSION_3, reason="a HookedTransformer holds none of GPT-2's modules")
@pytest.mark.parametrize("kind", ["subclass", "another module"])
def test_an_mlp_that_the_user_put_in_is_the_one_that_runs(kind):
    plain, tokenizer = tiny.plain("gpt2")
    model, texts = mf.load(plain, tokenizer=tokenizer), tiny.texts(3)
    mlp = unwrapped(model.blocks[0].mlp)
    if kind == "subclass":
        mlp.__class__ = type("Silent", (type(mlp),), {"forward": lambda _, x: 0 * x})
    else:
        model.blocks[0].mlp.set_original_component(torch.nn.Identity())
    with mf.options(fast=False):
        wanted = read_last(model, texts)
    torch.testing.assert_close(read_last(model, texts), wanted, atol=1e-4, rtol=1e-4)


@needs_onednn
@pytest.mark.usefixtures("on_onednn")
def test_a_product_that_is_not_fp32_is_given_up(monkeypatch):
    def rounding(x, weight, *_):
        return x.bfloat16().float() @ weight.T

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", rounding)
    left, right = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    with pytest.warns(UserWarning, match="not fp32"), products.OneDnnProducts():
        ours = [left @ right for _ in range(2)]
    assert all(torch.equal(each, left @ right) for each in ours)


@pytest.mark.parametrize(
    "family", [*tiny.DECODERS, *tiny.ENCODERS, "phi3", "mistral", "gemma3_text", "opt", "olmo2", "xlm-roberta"]
)
def test_fused_kernels_and_a_narrowed_last_block_change_no_reading(family):
    (plain, model), texts = tiny.pair(family), tiny.texts(3)
    with Operations() as run:
        ours = read_last(model, texts)
    if not tiny.ON_VERSION_3:
        assert [rows for rows, _ in run.shapes("mm", "addmm")][-2:] == [3, 3]
        assert bool(run.shapes("_softmax")) == (family in ("gptj", "gemma2"))
    torch.testing.assert_close(ours, last_states(plain, model, texts), atol=1e-4, rtol=1e-4)
    assert model.run_with_cache(torch.arange(7, 12)[None])[1]["blocks.1.attn.hook_pattern"].shape[-2:] == (5, 5)


@pytest.mark.filterwarnings("ignore:TransformerLens .* could not take")
@pytest.mark.parametrize("changes", [{"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}])
def test_fused_attention_keeps_a_scale_that_the_config_changes(changes):
    plain, tokenizer = tiny.plain("gpt2", **changes)
    model, texts = mf.load(plain, tokenizer=tokenizer), tiny.texts(2)
    torch.testing.assert_close(read_last(model, texts), last_states(plain, model, texts), atol=1e-4, rtol=1e-4)


def test_an_edit_after_the_last_block_is_shown_real_vectors():
    model, seen = tiny.loaded("gpt2"), []
    wanted = mf.activations(model, tiny.texts(1), sites="ln_final", positions=3)["ln_final"]
    with mf.patched(model, mf.Intervention(lambda x: (seen.append(x), x)[1], sites="ln_final", positions=3)):
        read_last(model, tiny.texts(1))
    torch.testing.assert_close(seen[0], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="only a Bridge splits a fused layer")
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi3"])
def test_a_weight_that_the_user_changed_in_a_bridge_reaches_fused_attention(family):
    plain, tokenizer = tiny.plain(family)
    model, texts = mf.load(plain, tokenizer=tokenizer), tiny.texts(2)
    before, values = read_last(model, texts), model.blocks[1].attn.v.original_component
    values.weight = torch.nn.Parameter(-values.weight.detach())
    with mf.options(fast=False):
        wanted = read_last(model, texts)
    assert not torch.allclose(before, wanted, atol=1e-2)
    torch.testing.assert_close(read_last(model, texts), wanted, atol=1e-4, rtol=1e-4)


def test_a_long_text_never_holds_a_pattern_even_on_the_plain_path(monkeypatch):
    monkeypatch.setattr(forward, "_LONGEST_UNFUSED", 8)
    with Operations() as run, mf.options(fast=False):
        read_last(tiny.rehooked("llama").bfloat16(), tiny.texts(2))
    assert not run.shapes("_softmax")


@pytest.mark.parametrize("family", ["gpt2", "gptj", "gpt_neox", "llama", "opt"])
def test_generation_under_edits_gives_the_plain_paths_logits(family):
    model, halved = tiny.loaded(family), mf.Intervention(lambda x: x / 2, sites="neuron")
    options = {"max_new_tokens": 3, "do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}

    def logits(fast):
        with mf.patched(model, mf.high_pass(), mf.zero_dims(3), halved), mf.options(fast=fast):
            return torch.stack(list(model.generate(torch.arange(7, 17).view(2, 5), **options).logits))

    torch.testing.assert_close(logits(fast=True), logits(fast=False), atol=1e-4, rtol=1e-4)


def put_off_all_logits(monkeypatch):
    monkeypatch.setattr(forward, "_MOST_LOGITS", 1)
    monkeypatch.setattr("mechfourier.engine.batch._FEWEST_LAZY_ROWS", 1)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bert"])
def test_large_logits_are_computed_only_as_they_are_sliced(family, monkeypatch):
    samples = Samples(backend_of(tiny.loaded(family)), tiny.texts(3))
    conditions = {
        site: [mf.Intervention(torch.zeros_like, sites=site, positions="all").bind(samples.backend)]
        for site in ("attn", "mlp")
    }
    plan = plan_for(samples.backend, list(conditions.values()), "all")
    with torch.no_grad():
        wanted = dict(samples.batch([0, 1, 2]).run_each(conditions))
        put_off_all_logits(monkeypatch)
        with Operations() as run:
            readings = dict(samples.batch([0, 1, 2], plan).run_each(conditions))
    assert {rows for rows, width in run.shapes("mm", "addmm") if width == samples.backend.n_logits} == {1}
    for name, reading in readings.items():
        assert len(reading.output) == len(wanted[name].logits)
        torch.testing.assert_close(reading.output[2:5], wanted[name].logits[2:5], atol=1e-4, rtol=1e-4)


def test_logits_that_the_model_changes_in_a_way_of_its_own_are_not_put_off(monkeypatch):
    model, texts = tiny.rehooked("llama"), tiny.texts(2)
    usual = model.forward
    model.forward = lambda *args, **kwargs: usual(*args, **kwargs).square()
    wanted = mf.evaluate(model, texts).loss
    put_off_all_logits(monkeypatch)
    assert mf.evaluate(model, texts).loss == pytest.approx(wanted)


def test_a_wide_model_runs_a_short_text_apart_from_a_long_one():
    backend = backend_of(tiny.loaded("gpt2"))
    assert padded_batches(backend, [200, 20, 210], reorder=True) == [[1, 0, 2]]
    backend.d_model = 768
    assert padded_batches(backend, [200, 20, 210], reorder=True) == [[1], [0, 2]]


@needs_onednn
def test_rows_are_unembedded_on_onednn_whether_or_not_they_are_put_off(monkeypatch):
    plain, tokens, used = tiny.plain("llama")[0], torch.arange(5, 17).reshape(2, 6), []
    backend, by_onednn = backend_of(tiny.rehooked("llama")), products._by_onednn
    monkeypatch.setattr(products, "_processor", lambda: "AuthenticAMD")
    monkeypatch.setattr(products, "_WIDE_HEAD", 0)
    monkeypatch.setattr(
        products, "_by_onednn", lambda rows, *more, **how: (used.append(len(rows)), by_onednn(rows, *more, **how))[1]
    )
    monkeypatch.setattr(forward, "_MOST_LOGITS", 0)
    inputs = Pass(tokens, scored=torch.ones(2, 6, dtype=torch.bool), shortcuts=True)
    with torch.no_grad():
        wanted, lazy = plain(tokens).logits.flatten(0, 1), forward.forward_lazily(backend, inputs)
        assert isinstance(lazy, forward.LazyLogits)
        for logits in (lazy[:], forward.forward(backend, inputs)):
            torch.testing.assert_close(logits, wanted, atol=1e-5, rtol=1e-4)
    assert used[-2:] == [12, 12]
    assert "forward" not in vars(unwrapped(backend.unembedding))


@needs_onednn
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_only_a_few_rows_on_several_threads_take_the_blocks_to_onednn(monkeypatch, family):
    plain, model = tiny.pair(family)
    model = tiny.rehooked(family) if tiny.ON_VERSION_3 else model  # A HookedTransformer has no linear modules.
    monkeypatch.setattr(products, "_processor", lambda: "AuthenticAMD")
    monkeypatch.setattr(products, "_LARGE_LAYER", 0)
    for threads, text, is_used in ((2, "a cat", True), (1, "a cat", False), (2, "a cat " * 14, False)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        with Operations() as run:
            ours = read_last(model, [text])
        assert (len(run.shapes("_linear_pointwise")) >= 4) is is_used
        torch.testing.assert_close(ours, last_states(plain, model, [text]), atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in backend_of(model).modules if type(module) is torch.nn.Linear)


def test_a_split_projection_is_one_product_until_one_of_its_parts_is_replaced():
    plain, tokenizer = tiny.plain("gpt2")
    model, texts = mf.load(copy.deepcopy(plain), tokenizer=tokenizer), tiny.texts(2)
    if not hasattr(attention := model.blocks[1].attn, "qkv"):
        pytest.skip("only a Bridge splits it")
    for fused in (3, 2):
        with Operations() as run:
            ours = read_last(model, texts)
        with mf.options(fast=False):
            torch.testing.assert_close(ours, read_last(model, texts), atol=1e-4, rtol=1e-4)
        assert [shape[-1] for shape in run.shapes("addmm")].count(3 * tiny.WIDTH) == fused
        unwrapped(attention.v).weight = torch.nn.Parameter(5 * unwrapped(attention.v).weight.detach())
