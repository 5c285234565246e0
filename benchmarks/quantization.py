"""A 5-bit recipe for SmolLM2-135M's 210 linear layers, against one run for each layer and format."""

import time

import gguf
import torch
import transformers

import mechfourier as mf

MODEL = "HuggingFaceTB/SmolLM2-135M"
FORMATS = ("Q4_0", "Q5_0", "Q8_0")
TEXTS, TOKENS = 8, 64
GOAL = 20


def ours(model, choosing, held_out):
    """The recipe and its held-out scores beside its rivals. The peer has no cause and no controls, so nor has this."""
    options = {"formats": FORMATS, "mean_bits": 5, "candidates": 0, "controls": 0}
    return mf.outliers.quantization_damage(model, choosing, held_out=held_out, **options)


def divergences(plain, tokens, recipes):
    """Hugging Face and gguf alone: the KL divergence under each recipe."""

    def logs():
        return plain(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)

    intact, found = logs(), []
    for recipe in recipes:
        weights = {name: plain.get_submodule(name).weight.data for name in recipe}
        for name, format in recipe.items():
            kind = gguf.GGMLQuantizationType[format]
            rounded = gguf.dequantize(gguf.quantize(weights[name].numpy(), kind), kind)
            plain.get_submodule(name).weight.data = torch.from_numpy(rounded)
        found.append(
            torch.nn.functional.kl_div(logs(), intact, log_target=True, reduction="none").sum(-1).mean().item()
        )
        for name, weight in weights.items():
            plain.get_submodule(name).weight.data = weight
    return found


def cpu_seconds(function, *arguments):
    start, result = time.process_time(), function(*arguments)
    return time.process_time() - start, result


def rows(share):
    model = mf.load(MODEL, device="cpu", prepend_bos=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    stream = torch.tensor(model.tokenizer.encode(" ".join(mf.sample_texts()), add_special_tokens=False))
    pieces, count = stream.unfold(0, TOKENS, TOKENS), max(4, round(share * TEXTS))
    texts = [model.tokenizer.batch_decode(ids) for ids in (pieces[:count], pieces[-count:])]

    our_seconds, found = cpu_seconds(ours, model, *texts)
    # Every run of the peer's costs about the same, so it does those of three layers, and its time is scaled.
    alone = [{name: format} for name in found.spared[:3] for format in FORMATS]
    seconds, _ = cpu_seconds(divergences, plain, pieces[:count], alone)
    runs = len(found.table) * len(FORMATS)
    peer_seconds = seconds * (runs + 1) / (len(alone) + 1)

    (wanted,) = divergences(plain, pieces[-count:], [found.recipe])
    reported = found.repairs.set_index("repair")["damage"][found.advised]
    if (difference := abs(reported / wanted - 1)) > 0.01:
        raise SystemExit(f"We report a KL divergence of {reported:.4g}, but Hugging Face gives {wanted:.4g}.")
    yield {
        "work": f"a recipe for {len(found.table)} linear layers, {count} texts",
        "peer": f"{runs} runs, scaled from {len(alone)}",
        "ours_cpu_s": our_seconds,
        "peer_cpu_s": peer_seconds,
        "ratio": peer_seconds / our_seconds,
        "goal": GOAL,
        "difference": difference,
    }
