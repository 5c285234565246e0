"""`mf.load`: any name, folder or Hugging Face model in, a TransformerLens model out."""

import atexit
import copy
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import dispatch_model
from torch import nn
from transformers import Mxfp4Config, PretrainedConfig, PreTrainedModel

from mechfourier.core.errors import InputError, check_choice, warn
from mechfourier.core.files import PathLike
from mechfourier.models import copying, hub
from mechfourier.models.adapters import Adapter
from mechfourier.models.conversion import with_hooks
from mechfourier.models.devices import check_device, default_device, every_device, free_memory
from mechfourier.models.families import is_encoder_only
from mechfourier.models.hooked import use_eager_attention
from mechfourier.models.merging import merged
from mechfourier.models.products import ALIGNMENT
from mechfourier.models.reference import Reference
from mechfourier.models.tokenization import settle_bos, settle_padding
from mechfourier.models.toys import load_toy, toy_files

_DTYPES = {"float64": torch.float64, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_SHARE_FOR_WEIGHTS = 0.85  # The rest is for activations.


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
    the model, it is a `HookedRootModule` with the same hook names. The result is checked on a trial input against the
    model as it was given, and is refused if it computes something else.

    Args:
        model: "gpt2-addition", the hub name or the folder of a model or an adapter, or a Hugging Face or PEFT model.
            A model that you pass is left as it is, and its weights are shared where they can be. A small model that was
            built in TransformerLens is named by its folder, or by its weights beside a config.json of its settings.
        adapter: The hub name or the folder of a PEFT adapter to merge in, with its head and its added tokens.
        device: The device to put the model on. By default a model that you pass stays where it is, and any other goes
            to the GPU if there is one.
        dtype: The type of its weights. By default a model that you pass keeps its own. Any other is fp32, or keeps
            its checkpoint's precision if fp32 would not fit on the device.
        prepend_bos: Whether prompts start with a BOS token. By default, as in training if `mechfourier train` made
            the model, and otherwise as the Hugging Face tokenizer does.
        tokenizer: The tokenizer, or image or audio processor, or its name. By default the one saved with the adapter,
            and otherwise the model's own.
        revision: A branch, tag or commit on the hub. An adapter's base model is by default at the revision that the
            adapter records.
        device_map: Spreads the model over devices, as in `from_pretrained`.
        trust_remote_code: Allow code from the model's repository to run.
    """
    precision = _as_dtype(dtype)
    if device is not None and device_map is not None:
        raise InputError("Give device= or device_map=, not both.")
    check_device(device)
    if (files := toy_files(model)) is not None:
        if any(option is not None for option in (adapter, tokenizer, revision, device_map)) or prepend_bos:
            raise InputError(
                f"{model} was built in TransformerLens and has no tokenizer. Give only device= and dtype=."
            )
        return load_toy(*files, str(model), precision or torch.float32, torch.device(device or default_device()))

    with torch.random.fork_rng(devices=[]):  # Building layers would move the user's seed along.
        if isinstance(model, str | os.PathLike):
            name, source = str(model), hub.resolve(model, adapter, revision)
            plain, reference = _from_files(source, precision, device, device_map, trust_remote_code)
        else:
            given = _checked_model(model, device_map)
            name = given.config.name_or_path or type(given).__name__
            source = hub.Source(given.config.name_or_path, hub.locate_adapter(adapter), revision)
            plain, reference = _from_memory(given, source.adapter, precision, device)
        plain = copying.text_part(copying.encoder_part(plain))

        preprocessor = _preprocessor(tokenizer, source, plain.main_input_name, trust_remote_code)
        if plain.main_input_name == "input_ids":
            wanted = source.saved_prepend_bos() if prepend_bos is None else prepend_bos
            prepend_bos = settle_bos(preprocessor, plain, wanted)
            settle_padding(preprocessor, plain)
            hooked = with_hooks(plain, preprocessor, reference)
        else:
            hooked = with_hooks(plain, None, reference)
            hooked.processor = preprocessor

    if not reference.output.isfinite().all():
        warn(f"{name} gives NaN or infinity on a trial input, so the loaded model could not be checked against it.")
    hooked.cfg.default_prepend_bos = bool(prepend_bos)
    if is_encoder_only(plain.config):
        name = f"the encoder of {name}"
    hooked.cfg.model_name = name if adapter is None else f"{name} + {adapter}"
    return hooked


def _as_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def _checked_model(model: object, device_map: object) -> PreTrainedModel:
    """The Hugging Face or PEFT model in what the user passed, if it is one that can be loaded."""
    if hasattr(model, "hook_dict"):
        raise InputError("This is already a TransformerLens model. Pass it to any mechfourier function as it is.")
    given = copying.unwrapped(model) if isinstance(model, nn.Module) else None
    if given is None or not hasattr(given, "main_input_name"):
        raise InputError(f"mf.load takes a name, a folder or a Hugging Face model, not {type(model).__name__}.")
    if device_map is not None:
        raise InputError("device_map= applies when loading by name. This model is already on its devices.")
    _check_config(given.config)
    _check_unquantized(given)
    return given


def _check_config(config: PretrainedConfig) -> None:
    if config.is_encoder_decoder and not is_encoder_only(config):
        raise InputError(
            f"A {config.model_type} model is an encoder-decoder, and mechfourier reads one residual stream. "
            "To study its encoder, register a family with encoder_only=True."
        )


def _check_unquantized(model: PreTrainedModel) -> None:
    # bitsandbytes keeps its scales beside the weights, and moves them in the first forward pass.
    from_bitsandbytes = any(type(module).__module__.startswith("bitsandbytes.") for module in model.modules())
    has_integers = any(weight.dtype in (torch.int8, torch.uint8) for weight in model.parameters())
    if from_bitsandbytes or has_integers or getattr(model, "is_quantized", False):
        raise InputError(
            "This model is quantised, so its stored weights are not those that it computes with. "
            "Load the checkpoint that it was made from, without a quantization_config."
        )


def _from_files(
    source: hub.Source,
    dtype: torch.dtype | None,
    device: str | torch.device | None,
    device_map: Any,
    trust_remote_code: bool,
) -> tuple[PreTrainedModel, Reference]:
    """A checkpoint with its adapter merged, and what it computed before the merge."""
    adapter = None if source.adapter is None else Adapter.read(source.adapter)
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": trust_remote_code}
    config = hub.load_config(source.base, **options)
    _check_config(config)
    kind, place = hub.saved_class(config, trust_remote_code=trust_remote_code), torch.device(device or default_device())
    count = hub.count_weights(kind, config, trust_remote_code=trust_remote_code)
    dtype = _precision_that_fits(source.base, count, dtype, config.dtype, place if device_map is None else None)
    read: Callable[..., tuple[PreTrainedModel, set[str]]]
    places = device_map if device_map is not None or place.type == "cpu" else {"": place}
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":  # gpt-oss's only form.
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    read = partial(hub.load_weights, source.base, dtype=dtype, device_map=places, **options)
    plain, unfilled = read(kind=kind)
    _check_unquantized(plain)
    for weight in plain.parameters() if "quantization_config" in options else ():
        if weight.dtype == torch.bfloat16:  # Some versions of transformers expand MXFP4 to nothing else.
            weight.data = weight.data.to(dtype)

    if adapter is not None and copying.is_offloaded(plain):
        # An adapter needs the weights at hand, so they are put in their places after it is merged.
        places = plain.hf_device_map
        plain, reference = _from_files(source, dtype, "cpu", None, trust_remote_code)
        return _offloaded(plain, places), reference
    if adapter is not None and not adapter.is_bundled_for(source.base):
        plain = _with_adapter(plain, unfilled, adapter, read)
    elif unfilled:
        raise InputError(
            f"{source.base!r} lacks {len(unfilled)} weights, such as {min(unfilled)}, which would be left random."
        )
    elif adapter is not None:
        adapter.merge_bundled(plain)
    if device_map is None:
        vars(plain).pop("hf_device_map", None)  # It is an ordinary model on one device.
        tensors = [*plain.to(place).parameters(), *plain.buffers()]
        # Products are slower on weights that are mapped unaligned. If any stayed, so would the whole file's pages.
        if any(own.is_cpu and own.data_ptr() % ALIGNMENT for own in tensors):
            for own in tensors:
                own.data = own.data.clone()
    use_eager_attention(plain)
    reference = Reference.of(plain)
    return merged(plain).eval().requires_grad_(), reference


def _precision_that_fits(
    name: str, count: int, wanted: torch.dtype | None, saved: torch.dtype | None, device: torch.device | None
) -> torch.dtype:
    """The precision to load `count` weights in. With no `device` they are spread over all, and may be offloaded."""
    free = sum(map(free_memory, every_device() if device is None else [device]))
    is_tight = count * torch.float32.itemsize > _SHARE_FOR_WEIGHTS * free
    own = saved if wanted is None and is_tight and saved is not None and saved.itemsize == 2 else None
    dtype = wanted or own or torch.float32
    if device is not None and (size := count * dtype.itemsize) > free:
        halve = "Pass dtype='bfloat16' to halve that, or" if dtype.itemsize > 2 else "Pass"
        raise InputError(
            f"In {dtype}, {name} takes {size / 1e9:.3g} GB, but {device} has {free / 1e9:.3g} GB free. "
            f"{halve} device_map='auto' to spread it over your devices and the host."
        )
    if own is not None:
        warn(f"In fp32, {name} would leave too little of the {free / 1e9:.3g} GB that is free, so it stays in {saved}.")
    return dtype


def _offloaded(plain: PreTrainedModel, places: dict[str, Any]) -> PreTrainedModel:
    folder = tempfile.mkdtemp(prefix="mechfourier-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return dispatch_model(plain, places, offload_dir=folder)


def _from_memory(
    given: PreTrainedModel, adapter: str | None, dtype: torch.dtype | None, device: str | torch.device | None
) -> tuple[PreTrainedModel, Reference]:
    """A copy of a model with its adapters merged, moved and cast, and what that copy has to compute."""
    if copying.is_offloaded(given) and (adapter or device is not None or dtype not in (None, given.dtype)):
        raise InputError(
            "Some of this model's weights are offloaded, so adapter=, dtype= and device= cannot change them. "
            "Give mf.load its name and device_map= instead."
        )
    plain = merged(copying.shallow_copy(given)).eval()
    reference = Reference.of(given)
    if adapter is not None:
        _checked_copy(plain, reference)
        copying.stop_sharing(plain)  # PEFT loads biases and embeddings straight into the base model.
        read = partial(hub.load_weights, None, state_dict=plain.state_dict(), dtype=plain.dtype)
        plain = _with_adapter(plain, set(), Adapter.read(adapter), read).to(plain.device)
        reference = Reference.of(plain)
        plain = merged(plain).eval().requires_grad_()
    if dtype not in (None, plain.dtype):
        reference = _cast(plain, dtype, _checked_copy(plain, reference))
    if device is not None:
        plain.to(device)
    return plain, reference


def _with_adapter(
    plain: PreTrainedModel, unfilled: set[str], adapter: Adapter, read: Callable[..., tuple[PreTrainedModel, set[str]]]
) -> PreTrainedModel:
    """The model with the adapter in it, unmerged. If that needs another head, `read` loads the weights under it."""
    if (head := adapter.other_head(plain)) is not None:
        kind, config = head
        plain, unfilled = read(kind, config=config, ignore_mismatched_sizes=True)
    adapter.attach(plain, unfilled)
    return plain


def _checked_copy(plain: PreTrainedModel, reference: Reference) -> Reference:
    """Hold the copy to the reference before a step that changes what it computes, and return what it computes now."""
    own = Reference.of(plain)
    if not reference.matches(own.output):
        raise InputError(
            "Once it is copied and its adapters are merged, this model gives other outputs than as you passed it. "
            "Merge them yourself, check the result, and pass that."
        )
    return own


def _cast(plain: PreTrainedModel, dtype: torch.dtype, before: Reference) -> Reference:
    """Cast in place, unless that costs more than rounding, and return what the model computes now."""
    copying.cast(plain, dtype)
    after = Reference.of(plain)
    if dtype.itemsize > before.dtype.itemsize:  # Nothing is lost, and any difference is the old rounding.
        return after
    if not before.matches(after.output, rounding=max(dtype, before.dtype, key=lambda each: torch.finfo(each).eps)):
        fault = "change by more than rounding" if after.output.isfinite().all() else "overflow, and are not finite"
        raise InputError(
            f"In {dtype}, this model's outputs {fault}. Leave dtype= out. "
            "To study the model in that precision all the same, cast it yourself before mf.load."
        )
    return after


def _preprocessor(given: Any, source: hub.Source, main_input: str, trust_remote_code: bool) -> Any:
    if given is None:
        return source.preprocessor(main_input, trust_remote_code=trust_remote_code)
    if isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given)  # noqa: PTH111  # A hub name is no path.
        revision = source.revision if name == source.base else None
        return hub.load_preprocessor(name, main_input, revision=revision, trust_remote_code=trust_remote_code)
    if main_input == "input_ids":
        given = getattr(given, "tokenizer", given)  # A multimodal model's processor holds one.
        if not hasattr(given, "added_tokens_decoder"):
            raise InputError(f"tokenizer= takes a Hugging Face tokenizer or its name, not {type(given).__name__}.")
    return copy.deepcopy(given)
