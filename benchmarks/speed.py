"""Each analysis and its peers, on the same inputs. `share` takes a part of the inputs, for a quick look."""

import random
from functools import cache, partial

import torch
import transformers
from peft import PeftModel

import mechfourier as mf
from benchmarks import peers
from benchmarks.timing import Peer, Race
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import backend_of
from mechfourier.models.hub import BUNDLED

BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
SCRIPT = "best plain script"
loaded = cache(mf.load)


@cache
def plain_adder():
    plain = PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(GPT2), BUNDLED["gpt2-addition"])
    return plain.merge_and_unload().eval().to(loaded("gpt2-addition").W_U.device)


def first(items, share, least=8):
    return items[: max(least, int(share * len(items)))]


def lens_race(problems, *others, goal, higher_goal=None, peak_goal=None, kind="problems"):
    model = loaded("gpt2-addition")
    script = Peer(SCRIPT, partial(peers.lens_by_hooks, model, problems), goal, higher_goal)
    work = f"lens, {len(problems):,} {kind}"
    return Race(
        work, lambda: mf.fourier_lens(model, problems).table["magnitude"].tolist(), [script, *others], peak_goal
    )


def lens(share):
    yield lens_race(first(mf.addition().test, share), goal=1.5, higher_goal=3, peak_goal=0.6)
    yield lens_race(mf.addition().test[:2], goal=1)


def lens_by_others(share):
    from nnsight import NNsight

    model, problems = loaded("gpt2-addition"), first(mf.addition().test, share)
    by_nnsight = partial(peers.lens_by_nnsight, model, NNsight(plain_adder().transformer))
    by_nnsight(problems[:8])
    by_cache = Peer("run_with_cache", partial(peers.lens_from_cache, model, problems), 5)
    yield lens_race(problems, Peer("nnsight", partial(by_nnsight, problems), 1.5), by_cache, goal=1.5, higher_goal=3)


def few_shot(share):
    yield lens_race(first(mf.addition().few_shot(4).test, share), goal=5, kind="4-shot problems")


def filters(share):
    model, problems = loaded("gpt2-addition"), first(mf.addition().test[:192], 2 * min(share, 0.5))
    chosen = {str(k): mf.remove_periods(components=k, hold=[]) for k in range(5, 255, 5)}
    some = [each.basis(model) for each in list(chosen.values())[:10]]
    peer = partial(peers.filters_one_by_one, model, problems, some)
    yield Race(
        f"{len(chosen)} filters, {len(problems)} problems",
        lambda: mf.ablate(model, problems, filters=chosen, controls=0).table["loss"][1:].tolist(),
        [Peer("run_with_hooks for each (10 timed)", peer, 5, 9, share=len(some) / len(chosen))],
        peak_goal=0.5,
    )


def ablation(share):
    problems = first(mf.addition().test[:256], share)
    yield Race(f"default ablation, {len(problems)} problems", partial(mf.ablate, loaded("gpt2-addition"), problems))


def some_texts(count):
    """Passages of 20 to 60 words."""
    rng, words = random.Random(0), " ".join(mf.sample_texts()).split()
    starts = rng.sample(range(len(words) - 60), count)
    return [" ".join(words[start : start + rng.randint(20, 60)]) for start in starts]


def texts(share):
    model, plain = loaded("gpt2-addition"), plain_adder()

    def states(own):
        read = mf.activations(model, own, layers=range(11), positions="all")
        return torch.stack([read["resid", layer] for layer in range(11)])

    def last_states(own):
        return mf.activations(model, own, sites="ln_final")["ln_final"]

    for own in map(some_texts, (2, 32)):
        higher = 2.4 if len(own) == 32 else None
        loss = Peer("one padded batch", partial(peers.loss_of_batch, plain, model.tokenizer, own), 1, higher)
        yield Race(f"evaluate, {len(own)} texts", lambda own=own: mf.evaluate(model, own).loss, [loss])
        for where, ours, peer in (("all", states, peers.hidden_states), ("last", last_states, peers.last_states)):
            script = Peer("output_hidden_states=True", partial(peer, plain, model.tokenizer, own), 1, higher)
            yield Race(f"activations at {where} positions, {len(own)} texts", partial(ours, own), [script])


def head_patches(share):
    model, rng = loaded("gpt2-addition"), random.Random(0)
    pairs = [[(rng.randint(10, 99), rng.randint(10, 99)) for _ in range(8 if share > 0.1 else 2)] for _ in range(2)]
    source, target = (
        mf.Problems([f"Put together {a} and {b}. Answer:" for a, b in own], [a + b for a, b in own]) for own in pairs
    )

    def ours():
        patch = partial(mf.patch_from, source, sites="head", positions="all")
        patches = {f"{layer}.{head}": patch(layers=layer, units=head) for layer in range(12) for head in range(12)}
        return mf.sweep(model, target, patches, controls=0).table["loss"][1:].tolist()

    peer = Peer("get_act_patch_attn_head_out_all_pos", partial(peers.patch_heads, model, source, target), 1.5, 3)
    yield Race(f"144 head patches, {len(target)} pairs", ours, [peer])


def generation(share):
    model, plain, count = loaded("gpt2-addition"), plain_adder(), 32 if share > 0.1 else 8
    prompt = model.tokenizer("The bridge was built in", return_tensors="pt")["input_ids"].to(plain.device)
    blur, dims = mf.high_pass(), [138, 447]
    changes = {
        "a filter": (blur, partial(peers.filtered, basis=blur.basis(model))),
        "zero_dims": (mf.zero_dims(dims), partial(peers.without_dims, dims=dims)),
        "rounded weights": (mf.quantized(inputs=None), peers.rounded),
    }

    def ours():
        return model.generate(prompt, max_new_tokens=count, do_sample=False, stop_at_eos=False, verbose=False)

    for name, (intervention, by_hand) in changes.items():
        peer = Peer(
            "plain Hugging Face generation",
            partial(peers.generate, plain, prompt, count),
            1 / 1.2,
            answer=lambda by_hand=by_hand: peers.generate(by_hand(plain), prompt, count),
        )
        with mf.patched(model, intervention):
            yield Race(f"generating {count} tokens under {name}", ours, [peer])


def plain_masked_loss(texts):
    """The loss without some dimensions in some layers, by Hugging Face alone, on the tokens that we mask."""
    backend = backend_of(loaded(BERT))
    batch = Samples(backend, texts).batch(list(range(len(texts))))
    labels = batch.tokens.masked_fill(~batch.inputs.scored, -100)
    inputs = {"input_ids": batch.inputs.main, "attention_mask": batch.real, "labels": labels}
    plain = transformers.AutoModelForMaskedLM.from_pretrained(BERT).eval().to(backend.device)
    return partial(peers.masked_loss_without, plain, {name: x.to(backend.device) for name, x in inputs.items()})


def by_layer(share):
    texts, dims = first(mf.sample_texts()[:16], share), [308, 381]
    loss = plain_masked_loss(texts)
    yield Race(
        f"removal by layer, {len(texts)} paragraphs",
        lambda: mf.outliers.layer_damage(loaded(BERT), texts, dims, each=False, controls=0).table["loss"].tolist(),
        [Peer("a whole run for each", lambda: torch.stack([loss(dims, [layer]) for layer in range(12)]), 1.8)],
    )


def find_outliers(share):
    texts, tried = first(mf.sample_texts()[:16], share), []
    loss = plain_masked_loss(texts)

    def ours():
        found = mf.find_outliers(loaded(BERT), texts)
        worst = found.table.nlargest(2, "damage")  # Harmless candidates are measured on fewer of the texts.
        tried[:] = worst["dim"]
        return (worst["damage"] + found.provenance["intact_loss"]).tolist()

    peer = Peer(
        "768 removals (2 timed)", lambda: torch.stack([loss([dim], range(12)) for dim in tried]), 20, share=2 / 768
    )
    yield Race(f"find_outliers, {len(texts)} paragraphs", ours, [peer], peak_goal=0.6)
