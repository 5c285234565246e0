"""What --only takes. The suites know it too, but importing them takes seconds, which --help should not wait for."""

from typing import Annotated

import typer

FOURIER = (
    "circuit, accounts, tens_accounts, tokenizer, score, planes, plane_effects, period_effects, plane_writers, "
    "lens_agreement, tens_planes, tens_plane_effects, tens_period_effects, tens_plane_writers, lens, "
    "accuracy_by_layer, number_logits, reconstruction, attribution, ablation, errors, errors_without_low_mlp, "
    "errors_without_high_attn, single_pass, causal_map, minimal_periods, steering, heads, neurons, embeddings, "
    "clusters, operand_spectrum, helix, probes"
)
OUTLIERS = (
    "outliers, massive, sinks, super_weights, patches, quantization, massive_dims, weights, damage, layer_damage, "
    "channels, frequency, predicted_frequency, predicted_tags, attention_maps, attention, anisotropy, "
    "rare_and_frequent, positions"
)

FourierOnly = Annotated[str | None, typer.Option(help=f"Run just these analyses, separated by commas: {FOURIER}.")]
OutliersOnly = Annotated[str | None, typer.Option(help=f"Run just these analyses, separated by commas: {OUTLIERS}.")]
