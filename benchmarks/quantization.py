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
    """The whole call, with its held-out scores and its rivals, but without its random controls."""
    return mf.outliers.quantization_damage(model, choosing, held_out=held_out, formats=FORMATS, mean_bits=5, controls=0)


def one_run_for_each(plain, tokens, pairs):
    """Hugging Face and gguf alone: the KL divergence with one layer in one format."""

    def logs():
        return plain(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)

    intact, damage = logs(), {}
    for name, format in pairs:
        layer, kind = plain.get_submodule(name), gguf.GGMLQuantizationType[format]
        weight = layer.weight.data
        layer.weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
        damage[name, format] = torch.nn.functional.kl_div(logs(), intact, log_target=True, reduction="sum").item()
        layer.weight.data = weight
    return {pair: total / intact.shape[:2].numel() for pair, total in damage.items()}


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
    # Every run of the peer's costs the same, so it does those of the three costliest layers, and its time is scaled.
    worst = found.overview().set_index("module")["damage"][:3]
    pairs = [(name, format) for name in worst.index for format in FORMATS]
    seconds, wanted = cpu_seconds(one_run_for_each, plain, pieces[:count], pairs)
    if (difference := max(abs(own / wanted[name, "Q4_0"] - 1) for name, own in worst.items())) > 0.01:
        raise SystemExit(f"Our layers' KL divergences differ from the peer's by up to {difference:.1%}.")
    runs = len(found.table) * len(FORMATS)
    peer_seconds = seconds * (runs + 1) / (len(pairs) + 1)
    yield {
        "work": f"a recipe for {len(found.table)} linear layers, {count} texts",
        "peer": f"{runs} runs, scaled from {len(pairs)}",
        "ours_cpu_s": our_seconds,
        "peer_cpu_s": peer_seconds,
        "ratio": peer_seconds / our_seconds,
        "goal": GOAL,
        "difference": difference,
    }
