"""Small models that were built in TransformerLens, from a config.json and weights under its names."""

import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mechfourier.core.errors import InputError, check_count
from mechfourier.models.hub import in_brief

CONFIG, WEIGHTS = "config.json", "model.safetensors"

# Both versions of TransformerLens build the same model from these settings. They differ on many of the others.
_REQUIRED = ("n_layers", "d_model", "d_head", "n_ctx", "d_vocab")
_OPTIONAL = ("n_heads", "d_mlp", "d_vocab_out", "act_fn", "normalization_type", "attn_only", "attention_dir", "eps")
_UNUSED = ("seed", "device", "init_weights", "model_name")
_BUFFERS = (".mask", ".IGNORE")
_LARGEST_SIZE = 1_000_000


def toy_files(name: Any) -> tuple[Path, Path] | None:
    """The config and the weights of such a model, given its folder or its weights. None for any other model."""
    if not isinstance(name, str | os.PathLike):
        return None
    path = Path(name).expanduser()
    config, weights = (path.parent / CONFIG, path) if path.is_file() else (path / CONFIG, path / WEIGHTS)
    try:
        settings = json.loads(config.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    is_toy = isinstance(settings, dict) and "d_vocab" in settings and "model_type" not in settings
    return (config, weights) if is_toy else None


def load_toy(config: Path, weights: Path, name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The model, in eval mode."""
    settings, tensors = _settings(config) | {"dtype": dtype, "device": str(device)}, _tensors(weights)
    try:
        with torch.random.fork_rng(devices=[]):
            model = _built(settings, tensors)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"The weights in {weights} do not fit the settings in {config}: {in_brief(error)}") from error
    model.cfg.model_name = name
    return model.eval()


def _settings(config: Path) -> dict[str, Any]:
    settings = {name: value for name, value in json.loads(config.read_bytes()).items() if name not in _UNUSED}
    if others := sorted(settings.keys() - {*_REQUIRED, *_OPTIONAL}):
        raise InputError(
            f"{config} sets {others[0]!r}, but a model without a tokenizer is built from "
            f"{', '.join((*_REQUIRED, *_OPTIONAL))} only. Build it in TransformerLens, and pass that model."
        )
    for name in _REQUIRED:
        check_count(f"In {config}, {name}", settings.get(name), 1, _LARGEST_SIZE)
    return settings


def _tensors(weights: Path) -> dict[str, Tensor]:
    if not weights.is_file():
        raise InputError(f"{weights.parent} has no {weights.name}. Give mf.load the file of weights that you mean.")
    try:
        tensors = (
            load_file(weights) if weights.suffix == ".safetensors" else torch.load(weights, "cpu", weights_only=True)
        )
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{weights} is damaged, or holds more than weights.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{weights} must hold a model's state_dict() and nothing else.")
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(_BUFFERS)}


def _built(settings: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    try:
        from transformer_lens import HookedTransformer, HookedTransformerConfig
    except ImportError:  # TransformerLens 4 removed it.
        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge import TransformerBridge
        from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

        config = TransformerBridgeConfig(**settings)
        model = TransformerBridge.boot_native(config, device=settings["device"], dtype=settings["dtype"])
        model.load_state_dict(convert_tl_checkpoint(tensors, config) if "embed.W_E" in tensors else tensors)
        return model
    model = HookedTransformer(HookedTransformerConfig(**settings))
    buffers = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(_BUFFERS)}
    model.load_state_dict(buffers | tensors)
    return model
