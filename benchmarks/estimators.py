"""How well four ways of estimating a patch at the last position agree with the patch, on plain Hugging Face models."""

import copy
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import transformers

import mechfourier as mf
from benchmarks.speed import GPT2
from tests.circuits.prompts import indirect_objects

SMOL = "HuggingFaceTB/SmolLM2-360M"


def units_digits(count):
    problems, sources = mf.addition(operands=range(10, 100), templates="{a} + {b} =").few_shot(4).pairs("units")
    rows = [row for row, answer in enumerate(problems.answers) if answer < 100][:count]
    return problems[rows].at_digit(0), sources[rows].at_digit(0)


def steady_norm(norm, inputs, _output):
    x, is_layer_norm = inputs[0], isinstance(norm, torch.nn.LayerNorm)
    x, epsilon = (x - x.mean(-1, keepdim=True), norm.eps) if is_layer_norm else (x, norm.variance_epsilon)
    scaled = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt().detach() * norm.weight
    return scaled + norm.bias if is_layer_norm else scaled


def steady_activation(_module, inputs, output):
    return inputs[0] * (output / inputs[0]).nan_to_num(0.5).detach()


class Runs:
    """Pairs of one length. The heads and the neurons are the inputs of their output matrices."""

    def __init__(self, name, model, pairs):
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self.body, self.is_gated = plain.base_model, name == SMOL
        names = ("o_proj", "down_proj", "act_fn") if self.is_gated else ("attn.c_proj", "mlp.c_proj", "mlp.act")
        self.heads, self.neurons, self.activations = (
            [module for path, module in plain.named_modules() if path.endswith(own)] for own in names
        )
        ours, theirs = (own.encode(model) for own in pairs)
        self.direction = plain.lm_head.weight[theirs.answer_ids] - plain.lm_head.weight[ours.answer_ids]
        self.ours, self.theirs = (plain.get_input_embeddings()(own.tokens) for own in (ours, theirs))
        self.shared = int((ours.tokens == theirs.tokens).all(0).cumprod(0).sum())
        self.pasts = {
            start: self.body(ours.tokens[:, :start]).past_key_values
            for start in (self.shared, ours.tokens.shape[1] - 1)
        }
        (source_gap, self.source, _), (self.gap, self.own, _) = self.run(blend=1), self.run()
        self.spread = source_gap - self.gap

    def run(self, changes=None, hooks=(), blend=None):
        """The gap, the units and their gradients: of the last token, or with `blend` of inputs nearer the source."""
        start, seen = max(self.pasts) if blend is None else self.shared, {}
        x, past = self.ours.lerp(self.theirs, blend or 0.0)[:, start:], copy.copy(self.pasts[start])
        past.layers = list(map(copy.copy, past.layers))

        def changed(module, inputs):
            seen[module] = (changes or {}).get(module, torch.clone)(inputs[0])
            return seen[module]

        with ExitStack() as stack, torch.enable_grad():
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook))
            for module in self.heads + self.neurons:
                stack.enter_context(module.register_forward_pre_hook(changed))
            states = self.body(inputs_embeds=x.requires_grad_(), past_key_values=past).last_hidden_state
            gap = (states[:, -1] * self.direction).sum()
        gradients = torch.autograd.grad(gap, list(seen.values()))
        return gap.item(), *(
            {m: x[:, -1:].detach() for m, x in zip(seen, own, strict=True)} for own in (seen.values(), gradients)
        )

    def estimators(self):
        """For each, the runs whose gradients it averages."""

        def nearer(module, share, z):
            return z + share * (self.source[module] - z).detach()

        rules = [(module, steady_norm) for module in self.body.modules() if "Norm" in type(module).__name__]
        rules += [(module, steady_activation) for module in self.activations]
        halved = dict.fromkeys(self.neurons if self.is_gated else (), lambda z: (z + z.detach()) / 2)
        return {
            "gradient": [self.run()],
            "integrated, 5 steps of the inputs": [self.run(blend=(step + 0.5) / 5) for step in range(5)],
            "integrated, 2 steps of the heads": [
                self.run({module: partial(nearer, module, share) for module in self.heads}) for share in (0.25, 0.75)
            ],
            "relevance rules": [self.run(halved, rules)],
        }

    def estimates(self, runs, modules):
        """As `[layer, width]`."""
        products = [(self.source[own] - self.own[own]) * sum(run[2][own] for run in runs) for own in modules]
        return torch.stack(products).sum((1, 2)) / len(runs) / self.spread

    def recovery(self, chosen):
        """Of the neurons that are true in `[layer, neuron]`."""
        patches = {
            own: partial(torch.where, mask, self.source[own]) for own, mask in zip(self.neurons, chosen, strict=True)
        }
        return (self.run(patches)[0] - self.gap) / self.spread


def largest(values, count):
    return set(np.argsort(-np.abs(values))[:count])


def rows(share):
    for name, pairs in (
        (GPT2, indirect_objects(max(8, int(32 * share)))),
        (SMOL, units_digits(max(8, int(16 * share)))),
    ):
        model = mf.load(name)
        runs, layers = Runs(name, model, pairs), model.cfg.n_layers
        table = mf.trace(model, *pairs, exact=layers * model.cfg.n_heads, circuit=False).table
        heads = table.sort_values(["layer", "unit"])["recovery"].to_numpy()
        mlps = [runs.recovery(own) for own in torch.eye(layers, dtype=torch.bool)]
        for estimator, own in runs.estimators().items():
            by_head = runs.estimates(own, runs.heads).reshape(len(heads), -1).sum(1).numpy()
            by_neuron = runs.estimates(own, runs.neurons)
            yield {
                "model": name,
                "estimator": estimator,
                "heads_r": np.corrcoef(by_head, heads)[0, 1],
                "largest_error": np.abs(by_head - heads).max(),
                "top_five_in_twelve": len(largest(heads, 5) & largest(by_head, 12)),
                "mlps_r": np.corrcoef(by_neuron.sum(1), mlps)[0, 1],
                "top_100_neurons": runs.recovery(by_neuron >= by_neuron.flatten().topk(100).values[-1]),
            }
