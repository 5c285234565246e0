"""Every analysis follows the model to a GPU, or to several. Without real ones, tests/pretend_gpus.py stands in."""

from contextlib import nullcontext
from dataclasses import fields
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import dispatch_model
from PIL import Image

import mechfourier as mf
from mechfourier.models.families import family_of
from tests import planted_adder, tiny
from tests.fourier.planted import with_few_draws
from tests.pretend_gpus import PretendGpus


def on_two_gpus(plain, tokenizer):
    """As `device_map="auto"` does: the later blocks and the final norm go to the second, and the head stays tied."""
    family, base = family_of(plain.config), plain.base_model_prefix
    blocks = f"{base}.{family.blocks}."
    names = [name for name, _ in (*plain.named_parameters(remove_duplicate=False), *plain.named_buffers())]
    owners = {name: name.rpartition(".")[0] for name in names if not name.startswith(blocks)}
    places = {name if blocks.startswith(owner) else owner: "cuda:0" for name, owner in owners.items()}
    places |= {f"{blocks}{layer}": f"cuda:{min(layer, 1)}" for layer in range(plain.config.num_hidden_layers)}
    places |= {f"{base}.{family.final_norm}": "cuda:1"} if family.final_norm else {}
    return mf.load(dispatch_model(plain, places), tokenizer=tokenizer)


LOADERS = {0: partial(mf.load, device="cpu"), 1: partial(mf.load, device="cuda"), 2: on_two_gpus}


def loaded(load, plain, tokenizer):
    return load(plain, tokenizer=tokenizer)


@with_few_draws
def fourier_analyses(load, _folder):
    model, problems = tiny.planted_periods([2, 5, 8, 40], noise=0.05, load=load)
    report = mf.analyse_fourier(model, problems[1::2], validation=problems[::2])
    assert report.skipped.keys() <= {"helix", "circuit", "accounts"}  # These problems are no sums.
    return [
        *report.values(),
        mf.fourier.fit_helix(loaded(load, *tiny.plain("gpt2")), values=range(20)),
        mf.outlier_overlap(model, problems[:8], [1, 5], periods=[5]),
        mf.spectrum(model, mf.remove_periods(5).basis(model).T),
        mf.fourier_lens(model, problems, convention="paper", keep_coefficients=True),
    ]


def interventions(load, _folder):
    model = loaded(load, *tiny.plain("llama"))
    problems = mf.Problems(tiny.problems(8).prompts, [3, 987] * 4)
    batch, blur = problems.encode(model), mf.high_pass(positions=[0, -1])
    hooks = blur.hooks(model, attention_mask=batch.attention_mask) + mf.zero_dims([3]).hooks(model)
    with torch.no_grad(), mf.patched(model, mf.steer(1, 5, keep_mean=problems)):
        logits = model.run_with_hooks(batch.tokens, attention_mask=batch.attention_mask, fwd_hooks=hooks)
    results = [pd.DataFrame(logits[:, 0, :9].cpu().numpy()), mf.fourier.head_lens(model, tiny.problems(8))]
    for edit in (blur, mf.outliers.mean_dims([3], tiny.texts(2)), mf.outliers.clamp_dims([3], 0.1)):
        with mf.patched(model, edit):
            results.append(mf.evaluate(model, problems, metric=lambda logits, ids: logits[range(len(ids)), ids]))
    return results


def fitted_planes(load, _folder):
    model, task = loaded(load, *planted_adder.digit_adder_parts()), planted_adder.task()
    train, test = task.train[:100].at_digit(0), task.test[:12].at_digit(0)
    planes = mf.fourier.fit_planes(model, train, periods=planted_adder.PERIODS, layers=2, decoy=None, controls=1)
    return [
        planes,
        mf.fourier.plane_effects(model, planes, test, shifts=1, controls=1),
        mf.fourier.period_effects(model, planes, test, controls=1),
        mf.fourier.plane_writers(model, planes, train[:12], test, controls=1),
    ]


def outlier_analyses(family, load, _folder):
    # A format of weights alone, since rounded inputs amplify a difference in the last bit.
    report = mf.analyse_outliers(loaded(load, *tiny.plain(family)), tiny.texts(), dims=[3, 9], formats="Q4_0")
    assert report.skipped.keys() <= {"predicted_tags", "massive_dims"}
    assert "has no massive activation" in report.skipped["massive_dims"]  # Its weights are random.
    return [result for name, result in report.items() if name != "verdict"]  # Its numbers are rounded into text.


def massive_analyses(load, _folder):
    model, texts = loaded(load, *tiny.planted_super_weight()), tiny.texts(4)
    return [
        mf.outliers.massive_activations(model, texts, controls=1),
        mf.outliers.attention_sinks(model, texts),
        mf.outliers.super_weights(model, texts, candidates=1, controls=1),
        mf.outliers.channel_ranges(model, texts, skip_massive=True),
    ]


def other_heads(load, folder):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)  # Wav2Vec2 starts with random biases.
    images = [Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)) for _ in range(4)]
    clips = mf.data.Audio([(rng.standard_normal(4000), 16000) for _ in range(4)], ["ab c"] * 4)
    cases = [
        (tiny.plain("bert", "ForSequenceClassification"), mf.data.Labelled(tiny.texts(4), [0, 1, 1, 0])),
        (tiny.plain("bert", "ForSequenceClassification", num_labels=1), tiny.texts(4)),
        (tiny.vit(), images),
        (tiny.wav2vec2(folder), clips),
    ]
    models = [(loaded(load, *parts), data) for parts, data in cases]
    return [run(*case) for case in models for run in (mf.evaluate, partial(mf.find_outliers, candidates=2))]


WORK = {
    "fourier": fourier_analyses,
    "interventions": interventions,
    "planes": fitted_planes,
    "encoder": partial(outlier_analyses, "bert"),
    "decoder": partial(outlier_analyses, "llama"),
    "massive": massive_analyses,
    "other heads": other_heads,
}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return cache(lambda work: WORK[work](LOADERS[0], tmp_path_factory.mktemp("cpu")))


# Two GPUs are the harder case, but on TransformerLens 3.9 only one gives a HookedTransformer.
ONE_GPU = ["fourier", "interventions", "decoder"] if tiny.ON_VERSION_3 else ["interventions", "other heads"]
TWO_GPUS = ["interventions"] if tiny.ON_VERSION_3 else list(WORK)


@pytest.mark.parametrize(("work", "gpus"), [*((work, 1) for work in ONE_GPU), *((work, 2) for work in TWO_GPUS)])
def test_results_on_gpus_are_those_on_the_cpu_and_are_kept_on_the_cpu(work, gpus, on_cpu, tmp_path):
    with nullcontext() if torch.cuda.device_count() >= gpus else PretendGpus():
        results = WORK[work](LOADERS[gpus], tmp_path)
        kept = [
            getattr(result, field.name) for result in results if hasattr(result, "title") for field in fields(result)
        ]
        assert all(value.device.type == "cpu" for value in kept if isinstance(value, torch.Tensor))
    for pair in zip(results, on_cpu(work), strict=True):
        pd.testing.assert_frame_equal(*(getattr(result, "table", result) for result in pair), rtol=1e-2, atol=1e-3)


def test_the_pretend_gpus_refuse_what_cuda_refuses():
    with PretendGpus():
        here, there = torch.ones(3), torch.ones(3, device="cuda:1")
        assert (2 * there[here > 0] + here.sum()).device == torch.device("cuda:1")
        assert there.cpu().numpy().tolist() == [1, 1, 1]
        for mistake in (lambda: here + there, lambda: here[there > 0], lambda: there.to("cuda:0") @ there):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        with pytest.raises(TypeError, match="numpy"):
            there.detach()[:2].numpy()
