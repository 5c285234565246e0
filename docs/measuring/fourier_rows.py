"""The rows about Fourier features. Each function names the runs that it reads, and yields a label and some cells."""

from mechfourier.fourier.space import CUTOFF_PERIOD

from .cells import accuracy, agreement, is_found, peak_periods, periods, share, tested

PAPER_PERIODS = (2, 2.5, 5, 10)
ABLATIONS = {
    ("low", "both"): "It needs the long periods",
    ("low", "mlp"): "The MLPs need them",
    ("low", "attn"): "Attention does not",
    ("high", "both"): "It needs the short periods",
    ("high", "attn"): "Attention needs them",
    ("high", "mlp"): "The MLPs do not",
}
NOT_NEEDED = [("low", "attn"), ("high", "mlp")]
MOST = 0.9
"""The share from which "nearly all" holds."""


def adding(bundled_score):
    score = bundled_score["score"]
    here = f"{accuracy(score, '.0%')} of {len(score.table):,} test problems"
    yield "A fine-tuned GPT-2 adds", here, agreement(score.accuracy_interval[0] > 0.95)


def reading(bundled):
    by_layer = bundled["accuracy_by_layer"].table.set_index("layer")
    layer = (by_layer["within_10"] - by_layer["exact"]).idxmax()
    row = by_layer.loc[layer]
    here = f"In layer {layer}, {share(row, 'within_10')} are within 10 and {share(row, 'exact')} exact"
    yield "It approximates first", here, agreement(row["within_10_low"] > MOST > row["exact_high"])

    peaks = peak_periods(bundled["lens"])
    yield "Its layers write a few waves", periods(peaks), agreement(*(period in peaks for period in PAPER_PERIODS))

    table = bundled["lens"].table
    power = (table["tracking"] * table["varying"]).fillna(0) ** 2
    long = power[table["period"] > CUTOFF_PERIOD].groupby(table["site"]).sum() / power.groupby(table["site"]).sum()
    here = f"Long periods have {long['mlp']:.0%} of the MLPs' moving power and {long['attn']:.0%} of attention's"
    yield "MLPs write long periods, attention short ones", here, agreement(long["mlp"] > 0.5, long["attn"] < 0.5)

    last = bundled["minimal_periods"].table.iloc[-1]
    here = f"{len(bundled['minimal_periods'].periods)} waves keep {share(last, 'accuracy')}: {tested(last)}"
    yield "A few waves meet at the answer", here, agreement(is_found(last))


def removing(bundled):
    rows = bundled["ablation"].table.set_index(["removed", "sites"])
    for name, claim in ABLATIONS.items():
        row = rows.loc[name]
        if name in NOT_NEEDED:
            yield claim, share(row, "accuracy"), agreement(row["accuracy_low"] > MOST)
            continue
        verdict = agreement(row["accuracy_change_high"] < 0, is_found(row))
        yield claim, f"{share(row, 'accuracy')}: {tested(row)}", verdict

    tens = bundled["errors_without_low_mlp"].table.set_index("modulus").loc[10]
    here = f"{share(tens, 'multiples')} are multiples of 10; shuffled, {tens['shuffled']:.0%}"
    yield "Without the MLPs' long periods, errors are large", here, agreement(is_found(tens))

    errors = bundled["errors_without_high_attn"].errors["error"].dropna().abs()
    near = (errors[errors > 0] < 6).mean()
    here = f"{near:.0%} of {(errors > 0).sum()}"
    yield "Without attention's short ones, errors are small", here, agreement(near > MOST, near > 0.25)

    alone = bundled["single_pass"].table.set_index(["period", "where"])
    inside, logits = alone.loc[2, "every module"], alone.loc[2, "final logits"]
    here = f"{share(inside, 'accuracy')}; in the final logits alone, {share(logits, 'accuracy')}"
    yield "Period 2 alone gives parity", here, agreement(inside["accuracy"] > MOST, logits["accuracy"] > MOST)

    longest = [alone.loc[520, where] for where in ("every module", "final logits")]
    here = "A median error of {:g}; in the final logits alone, {:g}".format(*(own["median_error"] for own in longest))
    is_near = [own["numbers"] > MOST and 2 * own["median_error"] < own["shuffled_median_error"] for own in longest]
    yield "Period 520 alone gives the rough size", here, agreement(*is_near)


def clusters(bundled):
    scores = bundled["clusters"].agreement.set_index("grouping")["adjusted_mutual_information"]
    by_size, by_tens = scores["magnitude"], scores["multiples of 10"]
    here = f"Adjusted mutual information {by_size:.2f} and {by_tens:.2f}"
    yield "They cluster by size and by multiples of 10", here, agreement(by_size > 0.2, by_tens > 0.2)


def embeddings(gpt2_numbers, pythia_numbers, roberta_numbers):
    runs = {"GPT-2": gpt2_numbers, "Pythia": pythia_numbers, "RoBERTa": roberta_numbers}
    lacking = {name: set(PAPER_PERIODS) - peak_periods(run["embeddings"]) for name, run in runs.items()}
    here = "; ".join(f"{name} lacks {periods(own)}" if own else f"{name} has all" for name, own in lacking.items())
    yield "Pre-trained embeddings have those waves", here, agreement(*(not own for own in lacking.values()))


def few_shot(few_shot):
    tens = few_shot["errors"].table.set_index("modulus").loc[10]
    here = f"SmolLM2-360M: {share(tens, 'multiples')}; shuffled, {tens['shuffled']:.0%}"
    yield "An untuned model errs by multiples of 10", here, agreement(is_found(tens))


def past_the_paper(bundled):
    best = bundled["steering"].best_layer
    moved = (best["moved"] * best["problems"]).sum() / best["problems"].sum()
    here = f"{moved:.0%} of the answers move as predicted in layer {best['layer'].iloc[0]}"
    yield "Turning the waves", here, f"found for {sum(best['verdict'] == 'found')} of {len(best)} shifts"

    neurons, row = bundled["neurons"], bundled["neurons"].removal.iloc[1]
    here = (
        f"They give {neurons.provenance['held_out_share']:.0%} of it. Without them {share(row, 'accuracy')} are right"
    )
    yield "The top 20 neurons of period 2", here, tested(row)


def planes_and_lens(bundled_planes):
    best = bundled_planes["lens_agreement"].overview()
    shared = best[best["p_value"] <= 0.05]
    here = f"They overlap by {shared['overlap'].min():.2f} to {shared['overlap'].max():.2f}"
    yield "Fitted planes and the lens's", here, f"found for {len(shared)} of {len(best)} periods"


def _digit(label: str, planes, effects):
    first = planes.table[planes.table["readable"]].groupby("period")["layer"].min()
    real = effects.table[effects.table["quantity"] == effects.provenance["of"]].set_index("layer")
    decoy, layer = effects.table[effects.table["quantity"] != effects.provenance["of"]], effects.used_from
    row = real.loc[real["moved"].idxmax() if layer is None else layer]
    removed = f"{share(row, 'accuracy')}: {row['removal_verdict']}"
    turned = f"{share(row, 'moved')} in layer {row.name}: {row['verdict']}"
    return label, f"{first.min()} to {first.max()}", turned, removed, f"{decoy['moved'].max():.0%}"


def digits(untuned):
    yield _digit("Units", untuned["planes"], untuned["plane_effects"])
    yield _digit("Tens", untuned["tens_planes"], untuned["tens_plane_effects"])


def _operands(label: str, run):
    probes, helix = run["probes"].overview(), run["helix"].overview().set_index("fit")["recovered"]
    moduli = ", ".join(map(str, probes["modulus"][probes["readable"]])) or "none"
    fits = f"{helix['helix']:.0%}: {run['helix'].verdict}"
    return label, periods(peak_periods(run["operand_spectrum"])), moduli, fits, f"{helix['PCA']:.0%}"


def gpt2_operands(gpt2_numbers):
    yield _operands("GPT-2's operand", gpt2_numbers)


def pythia_operands(pythia_numbers):
    yield _operands("Pythia-160m's", pythia_numbers)


def smollm2_operands(smollm2_numbers):
    yield _operands("SmolLM2-135M's", smollm2_numbers)


def modular(pizza, clock):
    for label, run in {"Pizza": pizza, "Clock": clock}.items():
        result = run["modular"]
        values = result.measures
        kept = [f"{values[f'{name}_accuracy']:.0%}" for name in ("restricted", "excluded")]
        kinds = [f"{values[name]:.3f}" for name in ("distance_irrelevance", "gradient_symmetricity", "circularity")]
        yield label, ", ".join(map(str, result.key_frequencies)), *kept, *kinds, result.algorithm
