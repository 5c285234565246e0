"""Each analysis and its peers, on the same inputs. `share` takes a part of the inputs, for a quick look."""

from functools import cache, partial

import torch
import transformers
from nnsight import NNsight
from peft import PeftModel

import mechfourier as mf
from benchmarks import peers
from benchmarks.timing import race
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import backend_of
from mechfourier.models.hub import BUNDLED

BERT = "google-bert/bert-base-uncased"
loaded = cache(mf.load)


def first(items, share):
    return items[: max(8, int(share * len(items)))]


def our_lens(problems):
    return mf.fourier_lens(loaded("gpt2-addition"), problems).table["magnitude"].tolist()


def lens(share):
    model, problems = loaded("gpt2-addition"), first(mf.addition().test, share)
    plain = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    plain = PeftModel.from_pretrained(plain, BUNDLED["gpt2-addition"]).merge_and_unload().eval().to(model.W_U.device)
    by_nnsight = partial(peers.lens_by_nnsight, model, NNsight(plain.transformer))
    by_nnsight(problems[:8])
    return race(
        f"lens, {len(problems):,} problems",
        partial(our_lens, problems),
        ("best plain script", 1.5, partial(peers.lens_by_hooks, model, problems)),
        ("nnsight", 1.5, partial(by_nnsight, problems)),
        ("run_with_cache", 5, partial(peers.lens_from_cache, model, problems)),
    )


def few_shot(share):
    problems = first(mf.addition().few_shot(4).test, share)
    peer = partial(peers.lens_by_hooks, loaded("gpt2-addition"), problems)
    return race(f"lens, {len(problems):,} 4-shot problems", partial(our_lens, problems), ("best plain script", 5, peer))


def filters(share):
    model, problems = loaded("gpt2-addition"), first(mf.addition().test[:192], share)
    chosen = {str(k): mf.remove_periods(components=k) for k in range(5, 255, 5)}
    peer = partial(peers.filters_one_by_one, model, problems, [each.basis(model) for each in chosen.values()])
    return race(
        f"{len(chosen)} filters, {len(problems)} problems",
        lambda: mf.ablate(model, problems, filters=chosen, controls=0).table["loss"][1:].tolist(),
        ("run_with_hooks for each", 5, peer),
    )


def plain_masked_loss(texts):
    """The loss without some dimensions in some layers, by Hugging Face alone, on the tokens that we mask."""
    backend = backend_of(loaded(BERT))
    batch = Samples(backend, texts).batch(list(range(len(texts))))
    labels = batch.tokens.masked_fill(~batch.inputs.scored, -100)
    inputs = {"input_ids": batch.inputs.main, "attention_mask": batch.real, "labels": labels}
    plain = transformers.AutoModelForMaskedLM.from_pretrained(BERT).eval().to(backend.device)
    loss = partial(peers.masked_loss_without, plain, {name: x.to(backend.device) for name, x in inputs.items()})
    loss([], [])
    return loss


def by_layer(share):
    texts, dims = first(mf.sample_texts()[:16], share), [308, 381]
    loss = plain_masked_loss(texts)
    return race(
        f"removal by layer, {len(texts)} paragraphs",
        lambda: mf.outliers.layer_damage(loaded(BERT), texts, dims, each=False, controls=0).table["loss"].tolist(),
        ("a whole run for each", 1.8, lambda: torch.stack([loss(dims, [layer]) for layer in range(12)])),
    )


def find_outliers(share):
    texts, tried = first(mf.sample_texts()[:16], share), []
    loss = plain_masked_loss(texts)

    def ours():
        found = mf.find_outliers(loaded(BERT), texts)
        tried[:] = found.table["dim"][:16]
        return (found.table["damage"][:16] + found.provenance["intact_loss"]).tolist()

    def sixteen():
        return torch.stack([loss([dim], range(12)) for dim in tried])

    sixteen.share = 16 / 768
    return race(f"find_outliers, {len(texts)} paragraphs", ours, ("768 removals (16 timed)", 20, sixteen))
