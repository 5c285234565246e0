"""A 5-bit recipe for SmolLM2-135M through llama.cpp, by its own KL, beside its own mixes.

    python -m benchmarks.llama_cpp CHOOSING.txt SCORING.txt

llama-quantize and llama-perplexity must be on the PATH.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import transformers
from einops import rearrange

import mechfourier as mf

MODEL = "HuggingFaceTB/SmolLM2-135M"
MIXES = ["Q4_0", "Q3_K_L", "Q4_1", "Q4_K_M"]
SAMPLE = ["--ctx-size", "256", "--chunks", "16", "--threads", "1"]  # It scores the second half of each chunk.


def convert(path):
    """The model in fp32 as a GGUF file. llama.cpp's packages do not hold its converter."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(MODEL), plain.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in plain.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring channels together.
            weight = rearrange(weight, "(head half pair) d -> (head pair half) d", half=2, pair=config.head_dim // 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def commands(choosing):
    lines = [line.strip() for line in choosing.read_text("utf-8").splitlines() if len(line) > 500]
    model = mf.load(MODEL, device="cpu", prepend_bos=False)
    texts = [model.tokenizer.decode(model.tokenizer.encode(line)[:64]) for line in lines[:32]]
    best = mf.outliers.quantization_damage(model, texts, formats=["Q4_0", "Q5_0", "Q8_0"], mean_bits=5, controls=0)
    own = {mix: f"llama-quantize model.gguf quantized.gguf {mix}" for mix in MIXES}
    return {"our recipe": best.export("llama.cpp"), **own}


def rows(commands, scoring, folder):
    def run(*words):
        return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stdout

    convert(folder / "model.gguf")
    perplexity = ["llama-perplexity", *SAMPLE, "--kl-divergence-base", "logits"]
    run(*perplexity, "--model", "model.gguf", "--file", scoring.resolve())
    for name, command in commands.items():
        run(*shlex.split(command))
        blocks = [
            own for own in gguf.GGUFReader(folder / "quantized.gguf").tensors if re.match("blk(?!.*norm)", own.name)
        ]
        bits = 8 * sum(int(own.n_bytes) for own in blocks) / sum(int(own.n_elements) for own in blocks)
        size = (folder / "quantized.gguf").stat().st_size / 1e6
        report = run(*perplexity, "--model", "quantized.gguf", "--kl-divergence")
        divergence = re.search(r"Mean +KLD: +(.*)", report)[1]
        yield f"{name:12}{bits:.2f} bits, {size:.1f} MB, KL {divergence}"


if __name__ == "__main__":
    choosing, scoring = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(commands(choosing), scoring, Path(folder)):
            print(row, flush=True)
