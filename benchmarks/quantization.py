"""Ranking SmolLM2-135M's 210 linear layers by what int8 costs in each, against one run for each layer."""

import time
from functools import partial

import torch
import transformers

import mechfourier as mf
from mechfourier.outliers.quantization.damage import CANDIDATES, rank_layers

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXTS, TOKENS = 8, 64
GOAL = 10


def ours(model, texts, calibration):
    """The ranking as `quantization_damage` makes it, without the search and the repairs that follow."""
    ranges = mf.outliers.channel_ranges(model, calibration)
    rounding = partial(mf.quantized, inputs="tensor", calibration=ranges)
    table = rank_layers(mf.Study(model, texts), rounding, ranges, CANDIDATES)
    return table.set_index("module")["damage"].dropna().to_dict()


def int8(x, limit):
    step = limit / 127
    return (x / step).round().clamp(-127, 127) * step


def one_run_for_each(plain, tokens, calibration):
    """Hugging Face alone."""
    layers = {
        name: module
        for name, module in plain.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not plain.lm_head
    }
    limits = {}
    hooks = [
        layer.register_forward_pre_hook(lambda module, args: limits.update({module: args[0].abs().max()}))
        for layer in layers.values()
    ]
    plain.model(calibration)
    for hook in hooks:
        hook.remove()

    def loss():
        return plain(tokens, labels=tokens, use_cache=False).loss.item()

    intact, damage = loss(), {}
    for name, layer in layers.items():
        weight = layer.weight.data
        layer.weight.data = int8(weight, weight.abs().amax(1, keepdim=True))
        with layer.register_forward_pre_hook(lambda module, args: int8(args[0], limits[module])):
            damage[name] = loss() - intact
        layer.weight.data = weight
    return damage


def cpu_seconds(function, *arguments):
    start, result = time.process_time(), function(*arguments)
    return time.process_time() - start, result


def worst_three(damage):
    return sorted(damage, key=damage.get, reverse=True)[:3]


def rows(share):
    model = mf.load(MODEL, device="cpu", prepend_bos=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    stream = torch.tensor(model.tokenizer.encode(" ".join(mf.sample_texts()), add_special_tokens=False))
    pieces = stream.unfold(0, TOKENS, TOKENS)
    count = max(1, round(share * TEXTS))
    tokens, calibration = pieces[:count], pieces[-count:]
    texts = [model.tokenizer.batch_decode(ids) for ids in (tokens, calibration)]

    our_seconds, found = cpu_seconds(ours, model, *texts)
    peer_seconds, wanted = cpu_seconds(one_run_for_each, plain, tokens, calibration)
    if set(worst_three(found)) != set(worst_three(wanted)):
        raise SystemExit(f"Our worst three layers are {worst_three(found)}, but the peer's are {worst_three(wanted)}.")
    yield {
        "work": f"ranking {len(wanted)} linear layers, {count} texts",
        "peer": "one run for each",
        "ours_cpu_s": our_seconds,
        "peer_cpu_s": peer_seconds,
        "ratio": peer_seconds / our_seconds,
        "goal": GOAL,
        "worst_three": ", ".join(name.removeprefix("model.layers.") for name in worst_three(found)),
        "difference": max(abs(damage - wanted[name]) for name, damage in found.items()),
    }
