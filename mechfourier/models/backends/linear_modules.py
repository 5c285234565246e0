"""Finding the linear layers of a model that is built of modules, inside a Bridge or not."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from mechfourier.models.backends.linear import LinearLayer, ModuleProduct, Product
from mechfourier.models.backends.linear_experts import expert_products
from mechfourier.models.backends.parts import unwrapped


def module_inputs(model: nn.Module, unembedding: nn.Module | None) -> dict[str, Product]:
    """Every linear module, by its path with a Bridge's wrappers left out."""
    products: dict[str, Product] = {}
    for path, module in model.named_modules(prefix=vars(model).get("checkpoint_path", "")):
        name = path.replace("._original_component", "")
        products |= {f"{name}.{own.attribute}": own for own in expert_products(module)}
        if isinstance(module, nn.Linear | Conv1D):
            products[name] = ModuleProduct(module, unembeds=module is unwrapped(unembedding))
    return products


def module_layers(model: nn.Module, blocks: Sequence[nn.Module]) -> list[LinearLayer]:
    """The blocks' weight matrices, by the names that they had before a Bridge wrapped them."""
    input_names = {(own.module, own.attribute): name for name, own in module_inputs(model, None).items()}
    paths = paths_of(model)
    layers = []
    for index, block in enumerate(blocks):
        modules = list(walk(block, paths[unwrapped(block)]))
        split = {fused: parts for _, wrapper, _ in modules for fused, parts in _split_copies(wrapper).items()}
        for name, _, module in modules:
            if _only_multiplies(module):
                parts = split.get(module, [module])
                names = dict.fromkeys(input_names[own, "weight"] for own in (*parts, module))
                layers.append(LinearLayer(name, index, tuple(map(ModuleProduct, parts)), tuple(names)))
            elif experts := expert_products(module):
                for own in experts:
                    layers.append(
                        LinearLayer(f"{name}.{own.attribute}", index, (own,), (input_names[module, own.attribute],))
                    )
            elif _holds_matrices(module):
                layers.append(LinearLayer(name, index))
    return layers


def paths_of(model: nn.Module) -> dict[nn.Module, str]:
    return {module: name for name, _, module in walk(model, "")}


def walk(wrapper: nn.Module, name: str) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """The model's own tree of modules: each one's name, what stands in its place, and the module itself.

    A part that was taken out of a checkpoint, as T5's encoder is, keeps the name that it had there.
    """
    module = unwrapped(wrapper)
    name = vars(module).get("checkpoint_path", name)
    yield name, wrapper, module
    for step, child in module.named_children():
        yield from walk(child, f"{name}.{step}" if name else step)


def _split_copies(wrapper: Any) -> dict[nn.Module, list[nn.Module]]:
    """A fused layer that this part of a Bridge never calls, and the copies that it calls instead."""
    parts: tuple[str, ...]
    if "split_qkv_matrix" in vars(wrapper) and hasattr(wrapper, "qkv"):
        fused, parts = wrapper.qkv, ("q", "k", "v")
    elif "split_gate_up_matrix" in vars(wrapper):
        fused = getattr(unwrapped(wrapper), vars(wrapper).get("fused_attr", "gate_up_proj"), None)
        parts = ("gate", "in")
    else:
        return {}
    return {unwrapped(fused): [unwrapped(getattr(wrapper, part)) for part in parts]}


def _only_multiplies(module: nn.Module) -> bool:
    """Whether it is a linear layer and no more. Some routers are subclasses that go on to choose the experts."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"


def _holds_matrices(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d) or "Norm" in type(module).__name__:
        return False
    return any(sum(size > 1 for size in weight.shape) > 1 for weight in module.parameters(recurse=False))
