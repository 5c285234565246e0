"""A recipe as the flags or the configuration of the tool that makes the real thing."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from mechfourier.core.errors import InputError, check_choice
from mechfourier.interventions.quantization import formats
from mechfourier.interventions.quantization.formats import COMPRESSED_TENSORS, LLAMA_CPP, TORCHAO, library, preset
from mechfourier.models.backends.linear import fused_name

Recipe = Mapping[str, str | None]
"""Each layer's format, by the checkpoint's own name for the layer. None is full precision."""

_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj$")
_GGUF_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "phi": "phi2", "olmo3": "olmo2", "cohere": "commandr"}
_GGUF_ARCHITECTURES |= dict.fromkeys(("roberta", "xlmroberta", "distilbert"), "bert")


def export(tool: str, recipe: Recipe, *, model_type: str, sizes: Mapping[str, int]) -> Any:
    """What a quantiser needs to make a recipe. It takes plain data, and no model.

    Args:
        tool: "llama.cpp" gives a `llama-quantize` command, "compressed-tensors" a dictionary of `config_groups` and
            `ignore`, and "torchao" an `FqnToConfig`.
        recipe: The name of a format, or None, for every linear layer in the blocks, by its whole name.
        model_type: The architecture, as its Hugging Face config names it.
        sizes: How many weights each layer has.
    """
    check_choice("tool", tool, (LLAMA_CPP, COMPRESSED_TENSORS, TORCHAO))
    if not any(recipe.values()):
        raise InputError("This recipe rounds no layer, so there is nothing to export.")
    own_names = {name: _name_in(tool, name) for name in dict.fromkeys(recipe.values()) if name}
    recipe = {layer: name and own_names[name] for layer, name in recipe.items()}
    if tool == LLAMA_CPP:
        return _for_llama_cpp(recipe, model_type)
    if model_type == "gpt2":
        raise InputError(f"{tool} quantises nn.Linear, and GPT-2 is built of Conv1D. Export a Q format to llama.cpp.")
    if experts := [layer for layer, name in recipe.items() if name and _EXPERTS.search(layer)]:
        raise InputError(f"Experts such as {experts[0]} are exported to llama.cpp only. Or pass keep='experts'.")
    if tool == COMPRESSED_TENSORS:
        return _for_compressed_tensors(recipe)
    configs = {layer: _torchao_config(name, sizes[layer]) for layer, name in recipe.items() if name}
    return library("torchao.quantization").FqnToConfig(configs)


def _name_in(tool: str, name: str) -> str:
    tools = formats.as_format(name).tools if "#" not in name else {}  # A function is named by its fingerprint.
    if tool not in tools:
        made = ", ".join(own for own in formats.NAMES if tool in formats.as_format(own).tools)
        elsewhere = f" Export it to {' or '.join(tools)}." if tools else ""
        raise InputError(f"{tool} cannot make {name}, only {made}.{elsewhere}")
    return tools[tool]


def _for_llama_cpp(recipe: Recipe, model_type: str) -> str:
    """Every layer is named, since llama.cpp has rules of its own for the rest. What the recipe omits gets Q8_0."""
    gguf, key = library("gguf"), re.sub("_text$|[-_]", "", model_type)
    kinds = {name.replace("-", ""): kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if (kind := kinds.get(_GGUF_ARCHITECTURES.get(key, key))) is None:
        raise InputError(f"gguf has no tensor names for the architecture {model_type!r}.")
    tensors = gguf.get_tensor_name_map(kind, len(recipe))
    blocks: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for layer, name in recipe.items():
        path = layer.replace("language_model.", "")  # The converter drops this, and for some models the first part.
        tensor = tensors.get_name(path) or tensors.get_name(path.partition(".")[2])
        if _EXPERTS.search(layer):  # Each architecture lists only the tensors that its converter writes.
            tensor = re.sub(r".*?(\d+)\..*experts\.(\w+)_proj", r"blk.\1.ffn_\2_exps", layer)
        if found := re.fullmatch(r"(.*blk\\\.)(\d+)(.*)", re.escape(f"{tensor}.weight")):
            end = found[3].replace("gate_up_exps", "(gate|up|gate_up)_exps")  # The converter may split the two.
            blocks[found[1], end, name or "f16"].append(found[2])
        elif name:
            raise InputError(f"gguf knows no layer {layer} in the blocks of the architecture {model_type!r}.")
    words = ["llama-quantize"]
    for (start, end, name), numbers in blocks.items():
        choice = numbers[0] if len(numbers) == 1 else f"({'|'.join(numbers)})"
        words += ["--tensor-type", f"^{start}{choice}{end}={name}"]
    return shlex.join([*words, "model.gguf", "quantized.gguf", "Q8_0"])


def _for_compressed_tensors(recipe: Recipe) -> dict[str, Any]:
    schemes: dict[str, Any] = {}
    first_of_fused: dict[str, str] = {}
    for layer, name in recipe.items():
        if recipe[first := first_of_fused.setdefault(fused_name(layer), layer)] != name:
            raise InputError(
                f"vLLM fuses {first} with {layer}, and refuses a checkpoint in which one is "
                f"{recipe[first] or 'exact'} and the other {name or 'exact'}. Give them one format."
            )
        if name:
            schemes.setdefault(name, preset(name)).targets.append(layer)
    groups = {f"group_{index}": own.model_dump(mode="json") for index, own in enumerate(schemes.values())}
    # A user's list replaces the default one, which holds the head.
    ignore = [layer for layer, name in {"lm_head": None, **recipe}.items() if not name]
    return {"config_groups": groups, "ignore": ignore}


def _torchao_config(name: str, size: int) -> Any:
    ao = library("torchao.quantization")
    match name:
        case "W8A8":
            return ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        case "FP8_DYNAMIC":
            return ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
        case "NVFP4A16":
            return library("torchao.prototype.mx_formats").NVFP4WeightOnlyConfig()
        case "NF4":
            config = library("torchao.prototype._nf4tensor_api").NF4WeightOnlyConfig()
            config.scaler_block_size = formats.nf4_scale_group(size)
            return config
    weights = preset(name).weights
    grid = ao.MappingType.SYMMETRIC if weights.symmetric else ao.MappingType.ASYMMETRIC
    return ao.IntxWeightOnlyConfig(getattr(torch, f"int{weights.num_bits}"), ao.PerGroup(weights.group_size), grid)
