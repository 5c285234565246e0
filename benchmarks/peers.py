"""What a researcher would write without mechfourier. Each returns the numbers that ours is checked against."""

import copy

import torch
from torch.nn.functional import cross_entropy
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

BATCH = 128


def number_ids(model):
    return [model.tokenizer.encode(str(n), add_special_tokens=False)[0] for n in range(520)]


def batches_by_length(model, problems, size=BATCH):
    """Batches with no padding at all, as (tokens, answer ids)."""
    batch = problems.encode(model)
    lengths = batch.attention_mask.sum(1)
    for length in lengths.unique().tolist():
        for rows in (lengths == length).nonzero()[:, 0].split(max(1, min(size, 2048 // length))):
            yield batch.tokens[rows, :length], batch.answer_ids[rows]


def amplitudes(model, states, unembed):
    """The summed spectra of [site, layer, problem, d_model], through the final norm and `unembed`."""
    norm = model.ln_final
    centred = states - states.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    normed = torch.cat([centred[:2] / scale[2, -1] * norm.weight, centred[2:] / scale[2:] * norm.weight + norm.bias])
    spectra = torch.fft.rfft(unembed(normed), norm="ortho")[..., 1:].abs()
    spectra[..., :-1] *= 2**0.5
    return spectra.sum(2)


def hook_names(model):
    sites = ("hook_attn_out", "hook_mlp_out", "hook_resid_post")
    return [f"blocks.{layer}.{site}" for site in sites for layer in range(model.cfg.n_layers)]


def lens_from_cache(model, problems):
    ids, total = number_ids(model), 0
    for tokens, _ in batches_by_length(model, problems, 32):
        _, cache = model.run_with_cache(tokens)
        states = torch.stack([cache[name][:, -1] for name in hook_names(model)]).unflatten(0, (3, -1))
        total += amplitudes(model, states, lambda x: (x @ model.W_U)[..., ids])
    return total / len(problems)


def lens_by_hooks(model, problems):
    rows, total, kept = model.W_U[:, number_ids(model)].contiguous(), 0, {}
    hooks = [(name, lambda x, hook, name=name: kept.update({name: x[:, -1]})) for name in hook_names(model)]
    for tokens, _ in batches_by_length(model, problems):
        model.run_with_hooks(tokens, fwd_hooks=hooks, stop_at_layer=model.cfg.n_layers, use_cache=False)
        states = torch.stack([kept[name] for name in hook_names(model)]).unflatten(0, (3, -1))
        total += amplitudes(model, states, lambda x: x @ rows)
    return total / len(problems)


def lens_by_nnsight(model, traced, problems):
    rows, total = model.W_U[:, number_ids(model)].contiguous(), 0
    for tokens, _ in batches_by_length(model, problems):
        kept = []
        with traced.trace(tokens, use_cache=False):  # It wraps the model without its head, so nothing is unembedded.
            for block in traced.h:
                kept.extend([block.attn.output[0][:, -1], block.mlp.output[:, -1], block.output[:, -1]])
        total += amplitudes(model, torch.stack(kept).unflatten(0, (-1, 3)).transpose(0, 1), lambda x: x @ rows)
    return total / len(problems)


def last_logits(model, tokens, hooks):
    """Unembeds by hand, since torch multiplies the strided slice that `logits_to_keep` takes one row at a time."""
    residual = model.run_with_hooks(tokens, fwd_hooks=hooks, stop_at_layer=model.cfg.n_layers, use_cache=False)
    return model.unembed(model.ln_final(residual[:, -1].contiguous()[None]))[0]


def filters_one_by_one(model, problems, bases):
    """The loss with each basis projected out of every attention and MLP output at the last position."""
    batches, losses = list(batches_by_length(model, problems)), []
    for basis in bases:

        def project(x, hook, basis=basis):
            x[:, -1] -= x[:, -1] @ basis @ basis.T
            return x

        hooks = [(name, project) for name in hook_names(model)[: 2 * model.cfg.n_layers]]
        totals = [cross_entropy(last_logits(model, tokens, hooks), ids, reduction="sum") for tokens, ids in batches]
        losses.append(sum(totals) / len(problems))
    return torch.stack(losses)


def masked_loss_without(plain, inputs, dims, layers):
    """A whole Hugging Face run with the gains and biases set to zero in place."""
    norms = [plain.bert.encoder.layer[layer].output.LayerNorm for layer in layers]
    weights = [weight for norm in norms for weight in (norm.weight, norm.bias)]
    saved = [weight[dims].clone() for weight in weights]
    for weight in weights:
        weight[dims] = 0
    loss = plain(**inputs).loss
    for weight, values in zip(weights, saved, strict=True):
        weight[dims] = values
    return loss


def padded(plain, tokenizer, texts):
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(plain.device)
    return batch["input_ids"], batch["attention_mask"]


def loss_of_batch(plain, tokenizer, texts):
    tokens, mask = padded(plain, tokenizer, texts)
    return plain(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100), use_cache=False).loss


def hidden_states(plain, tokenizer, texts):
    """The output of every block but the last, which Hugging Face gives only after the final norm."""
    tokens, mask = padded(plain, tokenizer, texts)
    states = plain.transformer(tokens, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
    return torch.stack([x[mask > 0] for x in states[1:-1]])


def last_states(plain, tokenizer, texts):
    tokens, mask = padded(plain, tokenizer, texts)
    states = plain.transformer(tokens, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
    return states[-1][range(len(mask)), mask.sum(1) - 1]


def patch_heads(model, source, target):
    """The loss with each head's output taken from the source, by TransformerLens's own helper."""
    _, cache = model.run_with_cache(source.encode(model).tokens)
    batch = target.encode(model)
    return get_act_patch_attn_head_out_all_pos(
        model, batch.tokens, cache, lambda logits: cross_entropy(logits[:, -1], batch.answer_ids)
    )


def generate(plain, prompt, count):
    return plain.generate(prompt, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0)


def filtered(plain, basis):
    """A copy of GPT-2 that projects a basis out of what each module writes at the last position."""

    def project(_module, _args, x):
        x[:, -1] -= x[:, -1] @ basis @ basis.T

    plain = copy.deepcopy(plain)
    for block in plain.transformer.h:
        block.attn.c_proj.register_forward_hook(project)
        block.mlp.c_proj.register_forward_hook(project)
    return plain


def without_dims(plain, dims):
    """A copy of GPT-2 with these dimensions of its norms' gains and biases at zero."""
    plain = copy.deepcopy(plain)
    for name, weight in plain.named_parameters():
        if ".ln_" in name:
            weight[dims] = 0
    return plain


def rounded(plain):
    """A copy of GPT-2 with its blocks' matrices in int8, with a scale for each output."""
    plain = copy.deepcopy(plain)
    for weight in plain.transformer.h.parameters():
        if weight.ndim == 2:
            step = weight.abs().amax(0) / 127
            weight.copy_((weight / step).round() * step)
    return plain
