"""`mf.trace` on GPT-2's indirect objects, against TransformerLens's own patching and estimates."""

from functools import partial

import torch
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import mechfourier as mf
from benchmarks import timing
from benchmarks.speed import GPT2, loaded
from tests.circuits.prompts import indirect_objects


def top_five(effects):
    return set(sorted(effects, key=lambda head: -abs(effects[head]))[:5])


def traced(model, pairs, column, **options):
    table = mf.trace(model, *pairs, **options).table.dropna(subset=column)
    return top_five(table.set_index(["layer", "unit"])[column].to_dict())


def patched_one_by_one(model, pairs):
    ours, theirs = (own.encode(model) for own in pairs)

    def gap(logits):
        return (
            logits[:, -1].gather(1, theirs.answer_ids[:, None]) - logits[:, -1].gather(1, ours.answer_ids[:, None])
        ).mean()

    gaps = get_act_patch_attn_head_out_all_pos(model, ours.tokens, model.run_with_cache(theirs.tokens)[1], gap)
    effects = gaps - gap(model(ours.tokens))
    return top_five(
        {(layer, head): float(effect) for layer, own in enumerate(effects) for head, effect in enumerate(own)}
    )


def estimated_pair_by_pair(model, pairs):
    (ours, theirs), totals = (own.encode(model) for own in pairs), {}
    for row, (own, other) in enumerate(zip(ours.answer_ids, theirs.answer_ids, strict=True)):
        with torch.enable_grad():
            gap = partial(lambda logits, own, other: logits[0, -1, other] - logits[0, -1, own], own=own, other=other)
            scores = attribution_patch(model, theirs.tokens[[row]], ours.tokens[[row]], gap).node_scores
        for node, score in scores.items():
            if node.kind == "attn_head_out":
                totals[node.layer, node.head] = totals.get((node.layer, node.head), 0) + score
    return top_five(totals)


def rows(share):
    """The peers treat every position, so each race is run at the last position, our default, and at all."""
    model, few, many = loaded(GPT2), indirect_objects(8), indirect_objects(max(8, int(64 * share)))
    races = [
        ("trace", few, "recovery", {}, "get_act_patch_attn_head_out_all_pos", patched_one_by_one, 12),
        ("estimates", many, "estimate", {"exact": 0, "circuit": False}, "attribution_patch", estimated_pair_by_pair, 3),
    ]
    for work, pairs, column, options, peer, by_peer, goal in races:
        theirs, wanted = timing.timed(partial(by_peer, model, pairs))
        for positions in ("last", "all"):
            ours = partial(traced, model, pairs, column, positions=positions, **options)
            ours()
            seconds, found = timing.timed(ours)
            yield {
                "work": f"{work} at {positions}, {len(pairs[0])} pairs",
                "ours_s": seconds,
                "peer": peer,
                "peer_s": theirs,
                "ratio": theirs / seconds,
                "goal": goal,
                "of_the_top_five": len(found & wanted),
            }
