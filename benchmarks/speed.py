"""Each analysis against its peers, in one process on the same inputs, with the answers compared."""

import time

import torch
import transformers

import mechfourier as mf
from benchmarks import peers
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.samples import Samples

BERT = "google-bert/bert-base-uncased"


def timed(function):
    def wait():
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    wait()
    start, result = time.perf_counter(), function()
    wait()
    return time.perf_counter() - start, result


def row(work, peer, goal, ours, theirs):
    (our_time, our_answer), (their_time, their_answer) = ours, theirs
    our_answer, their_answer = (torch.as_tensor(x).flatten().double().cpu() for x in (our_answer, their_answer))
    difference = float((our_answer - their_answer).norm() / their_answer.norm())
    if not difference < 1e-3:
        raise SystemExit(f"{work}: our answer and that of {peer} differ by {difference:.1e}.")
    times = {"ours_s": our_time, "peer_s": their_time, "ratio": their_time / our_time}
    return {"work": work, "peer": peer, **times, "goal": goal, "difference": difference}


def lens_rows(share):
    from nnsight import NNsight
    from peft import PeftModel

    from mechfourier.models.hub import BUNDLED

    model, task = mf.load("gpt2-addition"), mf.addition()
    plain = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    plain = PeftModel.from_pretrained(plain, BUNDLED["gpt2-addition"]).merge_and_unload().eval().to(model.W_U.device)
    test, shots = task.test[: int(share * len(task.test))], task.few_shot(4).test[: int(share * 256)]

    def lens(problems):
        return timed(lambda: mf.fourier_lens(model, problems).table["magnitude"].tolist())

    lens(test[:32])
    ours, work = lens(test), f"lens, {len(test):,} problems"
    yield row(work, "best plain script", 1.5, ours, timed(lambda: peers.lens_by_hooks(model, test)))
    yield row(work, "nnsight", 1.5, ours, timed(lambda: peers.lens_by_nnsight(model, NNsight(plain.transformer), test)))
    some = test[: len(test) // 4]  # This peer is slow. Fewer problems share fewer prefixes, which favours it.
    cached = timed(lambda: peers.lens_from_cache(model, some))
    yield row(f"lens, {len(some):,} problems", "run_with_cache", 5, lens(some), cached)
    yield row(
        f"lens, {len(shots)} 4-shot problems",
        "best plain script",
        5,
        lens(shots),
        timed(lambda: peers.lens_by_hooks(model, shots)),
    )

    problems, filters = test[: int(share * 64)], {str(k): mf.remove_periods(components=k) for k in range(5, 255, 5)}
    bases = [chosen.basis(model) for chosen in filters.values()]
    ours = timed(lambda: mf.ablate(model, problems, filters=filters, controls=0).table["loss"][1:].tolist())
    theirs = timed(lambda: peers.filters_one_by_one(model, problems, bases))
    yield row(f"50 filters, {len(problems)} problems", "run_with_hooks for each", 4, ours, theirs)


def outlier_rows():
    model, texts = mf.load(BERT), mf.sample_texts()[:16]
    anatomy = Anatomy(model)
    plain = transformers.AutoModelForMaskedLM.from_pretrained(BERT).eval().to(anatomy.device)
    batch = Samples(anatomy, texts).batch(list(range(len(texts))))  # So that the peer has the same masks.
    inputs = {
        "input_ids": batch.inputs.main,
        "attention_mask": batch.real,
        "labels": batch.tokens.masked_fill(~batch.inputs.scored, -100),
    }
    inputs = {name: value.to(anatomy.device) for name, value in inputs.items()}
    mf.evaluate(model, texts[:2])

    ours = timed(
        lambda: mf.outliers.layer_damage(model, texts, [308, 381], each=False, controls=0).table["loss"].tolist()
    )
    theirs = timed(
        lambda: torch.stack([peers.masked_loss_without(plain, inputs, [308, 381], [layer]) for layer in range(12)])
    )
    yield row("removal by layer, 16 paragraphs", "a whole run for each", 1.8, ours, theirs)

    seconds, found = timed(lambda: mf.find_outliers(model, texts))
    tried = found.table.head(16)
    sixteen, losses = timed(
        lambda: torch.stack([peers.masked_loss_without(plain, inputs, [dim], range(12)) for dim in tried["dim"]])
    )
    ours = seconds, (tried["damage"] + found.provenance["intact_loss"]).tolist()
    yield row("find_outliers, 16 paragraphs", "768 removals (16 timed)", 20, ours, (sixteen * 768 / 16, losses))


def arithmetic_rate(share):
    """The lens's matrix products a second, against one large product on this machine."""
    model, problems = mf.load("gpt2-addition"), mf.addition().test[: int(share * 850)]
    square = torch.randn(2048, 2048, device=model.W_U.device)
    peak = 2 * 2048**3 / min(timed(lambda: square @ square)[0] for _ in range(8))
    mf.fourier_lens(model, problems[:8])
    # The profiler counts without hooks, which would turn the shortcuts off.
    with torch.profiler.profile(with_flops=True) as profile:
        mf.fourier_lens(model, problems)
    work = sum(event.flops for event in profile.key_averages())
    seconds, _ = timed(lambda: mf.fourier_lens(model, problems))
    return {"peak_gflops": peak / 1e9, "lens_gflops": work / seconds / 1e9, "share": work / seconds / peak}
