"""`mf.load`: any name, folder or Hugging Face model in, a TransformerLens model out."""

import copy
import os
import tempfile
from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any

import torch
from torch import nn

from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.files import PathLike
from mechfourier.models import hub
from mechfourier.models.anatomy import head_of
from mechfourier.models.devices import check_device, default_device
from mechfourier.models.families import context_length, family_of, is_registered, unknown_family
from mechfourier.models.hooked import HookedModel
from mechfourier.models.precision import agree

_DTYPES = ("float64", "float32", "float16", "bfloat16")


def load(
    model: PathLike | nn.Module,
    *,
    adapter: PathLike | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    prepend_bos: bool | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device_map: Any = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a model as TransformerLens has it, unfolded and in eval mode.

    That is a `TransformerBridge` on TransformerLens 4 and a `HookedTransformer` on 3.9. Where those cannot reproduce
    the model, it is a `HookedRootModule` with the same hook names.

    Args:
        model: "gpt2-addition", a hub name, a model's or an adapter's folder, or a Hugging Face model. A model that
            you pass is left as it is, and its weights are shared where they can be.
        adapter: A PEFT adapter to merge in.
        device: By default a model that you pass stays where it is, and any other goes to the GPU if there is one.
        dtype: By default a model that you pass keeps its own, and any other is fp32.
        prepend_bos: Whether prompts start with a BOS token. By default, as in training if `mechfourier train` made
            the model, and otherwise as the Hugging Face tokenizer does.
        tokenizer: The tokenizer, or image or audio processor, or its name. By default the model's own.
        revision: A branch, tag or commit on the hub.
        device_map: Spreads the model over devices, as in `from_pretrained`.
        trust_remote_code: Allow code from the model's repository to run.
    """
    if isinstance(dtype, str):
        check_choice("dtype", dtype, _DTYPES)
    precision: torch.dtype | None = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if device is not None and device_map is not None:
        raise InputError("Give device= or device_map=, not both.")
    check_device(device)
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    if isinstance(model, str | os.PathLike):
        source, name = hub.resolve(model, adapter), str(model)
        plain = hub.load_weights(source.base, dtype=precision or torch.float32, device_map=device_map, **options)
        device = device or (default_device() if device_map is None else None)
    else:
        _check_hugging_face(model, device_map)
        name = model.config.name_or_path  # type: ignore[union-attr,assignment]
        source, plain = hub.Source(name, hub.locate_adapter(adapter)), hub.shallow_copy(model)
    plain = hub.merged(plain, source.adapter).eval()
    if precision not in (None, plain.dtype):
        plain.to(precision)
    if device is not None:
        plain.to(device)

    preprocessor = _preprocessor(tokenizer, source.base, plain.main_input_name, options)
    is_text = plain.main_input_name == "input_ids"
    if prepend_bos is None and (source.adapter or source.base):
        prepend_bos = source.saved_prepend_bos()
    if prepend_bos is None:
        prepend_bos = is_text and hub.prepends_bos(preprocessor)
    if is_text and preprocessor.pad_token is None:
        preprocessor.pad_token = preprocessor.eos_token
    if is_text and head_of(plain) == "classifier" and plain.config.pad_token_id is None:
        plain.config.pad_token_id = preprocessor.pad_token_id
    with torch.random.fork_rng(devices=[]):  # Wrapping builds layers, which would move the user's seed along.
        hooked = _hook(plain, preprocessor if is_text else None)
    if not is_text:
        hooked.processor = preprocessor
    hooked.cfg.default_prepend_bos = prepend_bos
    hooked.cfg.model_name = (name or type(plain).__name__) + (f" + {adapter}" if adapter else "")
    return hooked.eval()


def _check_hugging_face(model: Any, device_map: Any) -> None:
    if hasattr(model, "hook_dict"):
        raise InputError("This is already a TransformerLens model. Pass it to any mechfourier function as it is.")
    if not isinstance(model, nn.Module) or not hasattr(model, "save_pretrained"):
        raise InputError(f"mf.load takes a name, a folder or a Hugging Face model, not {type(model).__name__}.")
    if device_map is not None:
        raise InputError("device_map= applies when loading by name. This model is already on its devices.")


def _preprocessor(given: Any, name: str, main_input: str, options: dict[str, Any]) -> Any:
    if isinstance(given, str | os.PathLike):
        return hub.load_preprocessor(str(given), main_input)
    if given is not None:
        return copy.deepcopy(given)  # TransformerLens adds tokens to it.
    if not name:
        raise InputError("This model was built in memory, so it names no tokenizer or processor. Pass tokenizer=.")
    return hub.load_preprocessor(name, main_input, **options)


def _hook(plain: Any, tokenizer: Any) -> Any:
    config = plain.config
    if config.is_encoder_decoder:
        raise InputError(f"{type(plain).__name__} is an encoder-decoder, and mechfourier reads one residual stream.")
    config.architectures = [type(plain).__name__]
    head, family = head_of(plain), family_of(config)
    convert: Callable[[Any, Any], Any] | None = None
    if metadata.version("transformer-lens").startswith("3."):
        convert = _hooked_transformer if head == "causal" and not hasattr(plain, "hf_device_map") else None
    elif head in ("causal", "masked", "ctc") or (head == "classifier" and tokenizer is None):
        convert = _bridge
    failure = None
    if convert and not is_registered(config):
        try:
            hooked = convert(hub.shallow_copy(plain), _nameless(tokenizer)).eval()
            if tokenizer is None or _reproduces(hooked, plain):
                return hooked
        except Exception as error:  # TransformerLens refuses a model with many kinds of exception.
            failure = error
    if family is None:
        raise unknown_family(config) from failure
    return HookedModel(plain, family, tokenizer)


def _nameless(tokenizer: Any) -> Any:
    """A copy that TransformerLens cannot reload by name, which would lose any tokens that the user added."""
    if (tokenizer := copy.deepcopy(tokenizer)) is not None:
        tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    return tokenizer


@torch.no_grad()
def _reproduces(hooked: Any, plain: Any) -> bool:
    tokens = torch.arange(5, 13, device=plain.device if plain.device.type != "meta" else "cpu")[None]
    return agree(hooked(tokens), plain(tokens).logits, plain.dtype, up_to_constant=True)


def _bridge(plain: Any, tokenizer: Any) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    with tempfile.TemporaryDirectory() as nowhere:  # Given a name, the Bridge would look things up on the hub.
        return TransformerBridge.boot_transformers(nowhere, hf_model=plain, tokenizer=tokenizer)


def _hooked_transformer(plain: Any, tokenizer: Any) -> Any:
    loading = import_module("transformer_lens.loading_from_pretrained")
    with tempfile.TemporaryDirectory() as folder:  # A folder's config is read as it is; a name must be on a list.
        # It needs two entries that published configs have, and that a config built in memory lacks.
        plain.config.n_ctx = context_length(plain.config)
        if plain.config.model_type == "phi":
            plain.config.partial_rotary_factor = plain.config.rope_parameters["partial_rotary_factor"]
        plain.config.save_pretrained(folder)
        # Gemma's sizes are looked up by name, and never read from a config.
        source = plain.config.name_or_path if plain.config.model_type.startswith("gemma") else folder
        config = loading.get_pretrained_model_config(source, device=str(plain.device), dtype=plain.dtype)
        weights = loading.get_pretrained_state_dict(source, config, plain, dtype=plain.dtype)
    config.tokenizer_name = None
    model = import_module("transformer_lens").HookedTransformer(config, move_to_device=False)
    # Set by hand, because set_tokenizer would reload it by name.
    model.tokenizer, config.tokenizer_prepends_bos = tokenizer, hub.prepends_bos(tokenizer)
    model.load_state_dict(model.fill_missing_keys(weights), strict=False)
    return model.to(plain.device, print_details=False)
