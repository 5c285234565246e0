"""From a Hugging Face model to a TransformerLens model that computes the same."""

import copy
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module, metadata
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformer_lens import HookedRootModule
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError, warn
from mechfourier.core.installed import installed
from mechfourier.models import hub
from mechfourier.models.backends import Backend, backend_of, head_of
from mechfourier.models.backends.bridge import Bridge
from mechfourier.models.backends.linear_modules import walk
from mechfourier.models.backends.parts import HOOK_NAMES
from mechfourier.models.copying import shallow_copy
from mechfourier.models.devices import free_memory
from mechfourier.models.families import (
    Family,
    UnknownFamilyError,
    context_length,
    family_of,
    is_registered,
    turns_by_length,
    windows_of,
)
from mechfourier.models.forward import pick
from mechfourier.models.hooked import HookedModel, use_eager_attention
from mechfourier.models.hooks import tapped
from mechfourier.models.inference import family_for
from mechfourier.models.record import evaluating, suspended
from mechfourier.models.reference import Reference
from mechfourier.models.tokenization import appends_eos
from mechfourier.models.versions import bridge_fault

_READ_ONLY = ("pattern", "query", "key", "value")
_TRIED: WeakKeyDictionary[Any, Family | str | None] = WeakKeyDictionary()


class _UnfaithfulError(Exception):
    """TransformerLens loaded the model, but not as it is."""


@torch.no_grad()
def with_hooks(
    plain: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, reference: Reference
) -> HookedRootModule:
    """TransformerLens's own class if it reproduces `reference`, and otherwise a `HookedModel` that does.

    Args:
        plain: A model of our own, which this may change.
        tokenizer: Its tokenizer, which is kept as it is, or None for a model of images or sounds.
        reference: What the result has to compute.
    """
    plain.config.architectures = [type(plain).__name__]
    plain.config.return_dict = True
    use_eager_attention(plain)
    family = failure = unknown = None
    try:
        family = family_for(plain, reference)
    except UnknownFamilyError as error:  # TransformerLens may know enough of it for the lens and the filters.
        unknown = error
    try:
        converted = _converted(shallow_copy(plain), tokenizer, family)
        if converted is not None:
            vars(converted.eval())["family"] = family
            if not reference.matches(converted(reference.input_for(converted))):
                raise _UnfaithfulError("its outputs differ from the model's own")
            if family is not None and (family.layers or is_registered(plain.config)):
                converted.cfg.model_name = "its version"  # As a missing hook is reported.
                _compare_hooks(backend_of(converted), shallow_copy(plain), family, reference)
                vars(converted)["family"] = replace(family, fuses=_fuses(backend_of(converted), reference))
            return converted
    except Exception as error:  # TransformerLens fails with many kinds of exception.
        failure = error

    if family is None:
        raise InputError(str(unknown) if failure is None else f"{_given_up(plain, failure)} {unknown}") from failure
    hooked = HookedModel(plain, family, tokenizer).eval()
    output = hooked(reference.input_for(hooked))
    if reference.output.isfinite().all() and not output.isfinite().all():
        raise InputError(
            f"In {plain.dtype}, this {type(plain).__name__} overflows in the unfused attention that hooks need. "
            "Pass dtype='float32'."
        )
    if not reference.matches(output):
        raise InputError(
            f"With hooks, this {type(plain).__name__} does not give the outputs that it gives as you passed it. "
            "Hooks need attn_implementation='eager' and any adapter merged, so make those changes yourself to see "
            "which one matters, and pass the result."
        )
    if failure is not None:
        warn(f"{_given_up(plain, failure)} The Hugging Face model was hooked instead, which every analysis takes.")
    if family.layers:
        hooked.family = replace(family, fuses=_fuses(backend_of(hooked), reference))
    return hooked


def bridge_backend(bridge: Any) -> Bridge:
    """The backend of a Bridge. One that the user booted, of a family with no row, first has the trial of `mf.load`."""
    is_known = "family" in vars(bridge) or family_of(bridge.original_model.config)
    if not is_known and bridge not in _TRIED:
        with suspended(backend := Bridge(bridge)), evaluating(backend):
            _TRIED[bridge] = _tried(bridge, folded=backend.folded)
    if isinstance(found := _TRIED.get(bridge), str):
        raise InputError(f"This Bridge is refused: {found}. Load the model by its name or folder with mf.load(...).")
    return Bridge(bridge, found)


def _tried(bridge: Any, *, folded: bool) -> Family | str | None:
    """A Bridge's family, or what is wrong with it, or None if the trial shows neither."""
    try:
        twin = _plain_twin(bridge.original_model)
        family = family_for(twin, reference := Reference.of(twin))
    except Exception:  # As for offloaded weights. The lens and the filters have a check of their own.
        return None
    try:
        if not reference.matches(bridge(reference.input_for(bridge))):
            # Folding can leave the twin behind. But a Bridge counts Falcon's ALiBi twice, folded or not.
            return None if folded and not getattr(twin.config, "alibi", False) else "its output is not the model's"
        _compare_hooks(backend := Bridge(bridge, family), twin, family, reference)
    except Exception as error:  # TransformerLens fails with many kinds of exception.
        return hub.in_brief(error).rstrip(".")
    return replace(family, fuses=_fuses(backend, reference))


def _plain_twin(wrapped: PreTrainedModel) -> PreTrainedModel:
    """The model as it was before a Bridge replaced its modules, on the same weights."""
    with torch.device("meta"):
        twin = type(wrapped)._from_config(copy.deepcopy(wrapped.config), attn_implementation=None)
    originals = {path: module for path, _, module in walk(wrapped, "")}
    for path, module in twin.named_modules():
        for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, getattr(originals[path], name))
    use_eager_attention(twin)
    return twin.eval()


def _fuses(backend: Backend, reference: Reference) -> bool:
    """Whether the fused kernels give the output on the trial input, as they must for an inferred family."""
    given = reference.input_for(backend.model)
    last = torch.arange(given.shape[1])[None] == given.shape[1] - 1 if backend.head == "causal" else None
    try:
        with backend.fused(last):
            return replace(reference, output=pick(reference.output, last)).matches(pick(backend.model(given), last))
    except Exception:  # A stand-in can miss a part of a Bridge in any way.
        return False


def _given_up(plain: PreTrainedModel, failure: Exception) -> str:
    version, reason = metadata.version("transformer-lens"), hub.in_brief(failure).rstrip(".")
    return f"TransformerLens {version} could not take this {type(plain).__name__}: {reason}."


def _converted(
    plain: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, family: Family | None
) -> HookedRootModule | None:
    """The model in TransformerLens's own class, or None if TransformerLens does not claim to support it."""
    head = head_of(plain)
    if head == "causal" and family is not None and family.post_norm:
        return None  # In OPT-350m, a hook on a Bridge's ln2 would hand the next block the wrong shape.
    if installed("transformer-lens") < (4,):
        has_room_for_a_copy = plain.get_memory_footprint() < free_memory(plain.device) / 2
        is_supported = head == "causal" and not hasattr(plain, "hf_device_map") and has_room_for_a_copy
        is_supported &= not (family and family.layers and family.experts)  # It would lose the experts' names.
        converted = _hooked_transformer(plain) if is_supported else None
    else:
        is_supported = head in ("causal", "masked", "ctc") or (head == "classifier" and tokenizer is None)
        converted = _bridge(plain) if is_supported else None
    if converted is not None and tokenizer is not None:
        # Given a tokenizer as it builds a model, TransformerLens reloads it by name and makes it add a BOS.
        converted.tokenizer = tokenizer
        converted.cfg.tokenizer_prepends_bos = hub.prepends_bos(tokenizer)
        converted.cfg.tokenizer_appends_eos = head == "causal" and appends_eos(tokenizer)
    return converted


def _bridge(plain: PreTrainedModel) -> HookedRootModule | None:
    # boot_transformers is not used: it looks things up on the hub, and for some models it even runs pip.
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config
    from transformer_lens.utilities.multi_gpu import count_unique_devices, find_embedding_device

    try:
        architecture = determine_architecture_from_hf_config(plain.config)
    except ValueError:
        return None
    if fault := bridge_fault():
        raise _UnfaithfulError(fault)
    first_device, devices = find_embedding_device(plain), count_unique_devices(plain)
    bridge = build_bridge_from_module(plain, architecture, hf_config=plain.config)
    if first_device is not None:
        bridge.cfg.device, bridge.cfg.n_devices = str(first_device), devices
    return bridge


def _hooked_transformer(plain: PreTrainedModel) -> HookedRootModule | None:
    loading = import_module("transformer_lens.loading_from_pretrained")
    with tempfile.TemporaryDirectory() as folder:  # A folder's config is read as it is; a name must be on a list.
        # It needs two entries that published configs have, and that a config built in memory lacks.
        plain.config.n_ctx = context_length(plain.config)
        if plain.config.model_type == "phi":
            plain.config.partial_rotary_factor = plain.config.rope_parameters["partial_rotary_factor"]
        plain.config.save_pretrained(folder)
        # Gemma's sizes are looked up by name, and never read from a config.
        source = plain.config.name_or_path if plain.config.model_type.startswith("gemma") else folder
        try:
            config = loading.get_pretrained_model_config(source, device=str(plain.device), dtype=plain.dtype)
        except NotImplementedError:
            return None
        weights = loading.get_pretrained_state_dict(source, config, plain, dtype=plain.dtype)
    config.tokenizer_name = None
    model = import_module("transformer_lens").HookedTransformer(config, move_to_device=False)
    model.load_state_dict(model.fill_missing_keys(weights), strict=False)
    _compare_reach(model, plain)
    return model.to(plain.device, print_details=False)


def _compare_reach(converted: Any, plain: PreTrainedModel) -> None:
    """Require that a `HookedTransformer` treats distant tokens as the model does, which no short trial can show."""
    config, context = plain.config, converted.cfg.n_ctx
    if turns_by_length(config):
        raise _UnfaithfulError("it keeps one set of rotary frequencies, where the model's depend on the text's length")
    rotary = getattr(plain.base_model, "rotary_emb", None)
    for layer, (block, window) in enumerate(zip(converted.blocks, windows_of(config), strict=True)):
        own = converted.cfg.window_size if block.attn.attn_type == "local" else context
        if min(own, context) != min(window or context, context):
            raise _UnfaithfulError(f"its layer {layer} sees {own} tokens, where the model's sees {window or 'all'}")
        if rotary is not None:
            prefix = "" if hasattr(rotary, "inv_freq") else f"{config.layer_types[layer]}_"
            wanted = getattr(rotary, f"{prefix}inv_freq").float().cpu().repeat(2).sort().values
            turns = block.attn.rotary_sin[1].float().atan2(block.attn.rotary_cos[1].float()).cpu().sort().values
            rounding = max(2 * torch.finfo(plain.dtype).eps, 1e-4)
            if not torch.allclose(turns, wanted, rtol=rounding, atol=0.01 / context):
                raise _UnfaithfulError(f"its layer {layer} has other rotary frequencies than the model's")


def _compare_hooks(theirs: Backend, plain: PreTrainedModel, family: Family, reference: Reference) -> None:
    """Require that TransformerLens's hooks see, and change, what the family's modules compute in `plain`."""
    ours = backend_of(HookedModel(plain, family, None).eval())
    # The norms come first, since in OLMo's blocks their outputs are also what is written.
    sites = [site for site in reversed(HOOK_NAMES) if site != "neuron" or not ours.has_experts]
    points = [point for point in ours.points(sites) if ours.hook_name(point)]
    wanted, seen = (_halved_throughout(backend, points, reference) for backend in (ours, theirs))
    for point, state in wanted.items():
        if point not in seen or not replace(reference, output=state.cpu()).matches(seen[point]):
            raise _UnfaithfulError(f"its hooks do not follow the model as far as {ours.hook_name(point)}")


def _halved_throughout(backend: Backend, points: list[Point], reference: Reference) -> dict[Point, Tensor]:
    """What these points hold, in the order of the pass, when each that can be changed is halved."""
    states = {}

    def halve(point: Point, x: Tensor) -> Tensor:
        states[point] = x if point.site in _READ_ONLY else x / 2
        return states[point]

    with ExitStack() as stack:
        for point in points:
            stack.enter_context(tapped(backend, backend.tap(point), partial(halve, point)))
        backend.model(reference.input_for(backend.model))
    return states
