"""The largest output of every module, against hooks on plain Hugging Face and against a run in fp16."""

import copy
from contextlib import ExitStack
from functools import partial

import pytest
import torch

import mechfourier as mf
from tests import tiny

TEXTS = [text[: 40 + 30 * row] for row, text in enumerate(tiny.texts(3))]
keeps_names = pytest.mark.skipif(tiny.ON_VERSION_3, reason="A HookedTransformer has modules of its own")


def largest_outputs(plain, tokenizer, texts=TEXTS, prefix=""):
    largest = {}

    def note(name, _module, _args, output):
        if isinstance(x := output[0] if isinstance(output, tuple) else output, torch.Tensor):
            size = x.float().abs().nan_to_num(torch.inf, torch.inf).max().item()
            largest[name] = max(largest.get(name, 0), size)

    with ExitStack() as stack, torch.no_grad():
        for name, module in list(plain.named_modules(prefix=prefix))[1:]:
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        for text in texts:
            plain(tokenizer(text, return_tensors="pt")["input_ids"])
    return largest


@pytest.mark.parametrize("family", ["bert", "t5", *(pytest.param(own, marks=keeps_names) for own in ("gpt2", "llama"))])
def test_each_modules_largest_output_is_that_of_plain_hugging_face(family):
    plain, model = tiny.pair(family)
    found = mf.outliers.massive_activations(model, TEXTS)
    wanted = largest_outputs(
        plain.encoder if family == "t5" else plain, model.tokenizer, prefix="encoder" * (family == "t5")
    )
    ours = found.outputs.set_index("module")["largest"].to_dict()
    ours, wanted = ({name: size for name, size in own.items() if "drop" not in name} for own in (ours, wanted))
    assert ours == pytest.approx(wanted, rel=1e-4)
    assert found.overflows == []
    assert "No module's output overflows" in found.in_fp16()
    assert "fp16" not in found.summary()


def test_the_module_that_is_named_is_where_a_run_in_fp16_fails_though_the_residual_stays_small():
    plain, tokenizer = tiny.plain("llama")
    mlp = plain.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight[5] *= 1e5
        mlp.down_proj.weight[:, 5] = 0
    found = mf.outliers.massive_activations(mf.load(plain, tokenizer=tokenizer), TEXTS)
    in_half = largest_outputs(copy.deepcopy(plain).half(), tokenizer)
    failing = next(name for name, size in in_half.items() if size == torch.inf)
    assert failing == "model.layers.1.mlp.up_proj"
    assert found.overflows[0] == ("blocks.1.mlp.hook_pre_linear" if tiny.ON_VERSION_3 else failing)
    assert found.layers["largest"].max() < 100
    assert f"{found.overflows[0]} would overflow" in found.summary()


@pytest.mark.real
def test_flan_t5_overflows_where_it_does_in_fp16():
    import transformers

    model, texts = mf.load("google/flan-t5-small"), [text[:150] for text in mf.sample_texts()[:2]]
    found = mf.outliers.massive_activations(model, texts, controls=0)
    half = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small").half().encoder
    in_half = largest_outputs(half, model.tokenizer, texts, "encoder")
    assert found.overflows[0] == next(name for name, size in in_half.items() if size == torch.inf)
