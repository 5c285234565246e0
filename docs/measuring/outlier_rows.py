"""The rows about outliers. Each function names the runs that it reads, and yields a label and some cells."""

from .cells import agreement, estimate, is_found, tested

MOST_NAMED = 4
PAPER_LAYERS = {"381": range(3, 6), "308": range(9, 11)}


def _outliers(result) -> str:
    rows = result.table[result.table["verdict"] == "outlier"].to_dict("records")
    named = [f"{row['dim']}: {estimate(row, 'damage', '.2f')}" for row in rows[:MOST_NAMED]]
    more = [f"{len(rows) - MOST_NAMED} more"] * (len(rows) > MOST_NAMED)
    undecided = [f"{len(result.undecided)} undecided"] * bool(result.undecided)
    return "; ".join([*(named or ["None"]), *more, *undecided])


def _is_pair(result, pair: set[int]) -> str:
    return agreement(pair <= set(result.dims), set(result.dims) <= pair)


def _together(damage):
    """The loss without all the dimensions, as a cell; and how many times the intact loss that is."""
    intact, row = damage.table.iloc[0], damage.table.query("method == 'zero' and removed == 'together'").iloc[0]
    draws = damage.draws.groupby("control")["damage"].mean()
    here = (
        f"{intact['loss']:.2f} rises by {estimate(row, 'damage', '.2f')}; random dimensions add {draws['dims']:z.2f} "
        f"and pushes {draws['push']:.2f}: {tested(row)}"
    )
    return here, row["loss"] / intact["loss"], is_found(row)


def bert_damage(bert):
    yield "BERT has two outliers", _outliers(bert["outliers"]), _is_pair(bert["outliers"], {308, 381})
    here, times, is_beyond_controls = _together(bert["damage"])
    yield "Without them BERT's loss soars", here, agreement(times > 1.5, is_beyond_controls)

    worst = bert["layer_damage"].tested.set_index("removed")
    early, late = worst.loc["381"], worst.loc["308"]
    here = f"381 in layer {early['layer']}: {tested(early)}; 308 in {late['layer']}: {tested(late)}"
    as_in_paper = (worst.loc[dim, "layer"] in layers for dim, layers in PAPER_LAYERS.items())
    yield "Each matters in its own layers", here, agreement(*as_in_paper)


def bert_predictions(bert):
    row = bert["predicted_frequency"].means.set_index("removed").loc["together"]
    here = f"The mean log10 count shifts by {estimate(row, 'shift', '+.2f')}: {tested(row)}"
    yield "Predictions become more frequent tokens", here, agreement(is_found(row), row["shift_low"] > 0)

    row = bert["predicted_tags"].overview().set_index("removed").loc["together"]
    here = f"{row['tag']} gains {100 * row['shift']:.0f} points: {tested(row)}"
    is_named = row["tag"] in ("NOUN", "PUNCT", "SYM", "ADP")
    yield "Their parts of speech shift", here, agreement(is_named and row["shift_low"] > 0, is_named and is_found(row))


def bert_tracking(bert):
    def peak(result, dim: int) -> tuple[str, bool]:
        row = result.overview().set_index("dim").loc[dim]
        place = "the embedding" if row["layer"] < 0 else f"layer {row['layer']}"
        return f"{dim}: {row['pearson']:.2f} in {place}, {tested(row)}", is_found(row)

    cells, found = zip(*(peak(bert["frequency"], dim) for dim in (308, 381)), strict=True)
    yield "Their size tracks token frequency", "; ".join(cells), agreement(*found)
    here, found = peak(bert["attention"], 381)
    yield "It tracks the attention received", here, agreement(found)

    maps = bert["attention_maps"]
    bars, p_value = maps.overview().set_index("condition")["strongest_bar"], max(maps.p_values.values(), default=1)
    fall = f"from {bars['intact']:.0%} to {bars['without']:.0%}"
    here = f"In one text, the most attended token falls {fall} (p = {p_value:.2g})"
    yield "They make attention's vertical bars", here, agreement(bars["without"] < bars["intact"], p_value <= 0.05)

    row = bert["anisotropy"].table.sort_values("share").query("anisotropy >= 0.05").iloc[-1]
    here = f"{row['share']:.0%} of the mean cosine in layer {row['layer']:.0f} (p = {bert['anisotropy'].p_value:.2g})"
    yield "They make the states anisotropic", here, agreement(bert["anisotropy"].p_value <= 0.05)


def roberta_outliers(roberta):
    yield "RoBERTa has two", _outliers(roberta["outliers"]), _is_pair(roberta["outliers"], {77, 588})


def roberta_damage(roberta_pair):
    here, times, is_beyond_controls = _together(roberta_pair["damage"])
    yield "So does RoBERTa's", here, agreement(times > 2.5, is_beyond_controls)


def proteins(esm):
    yield "A protein model has none", f"ESM-2 8M. {_outliers(esm['outliers'])}", agreement(not esm["outliers"].dims)


def speech(wav2vec2):
    yield "A speech model has none", _outliers(wav2vec2["outliers"]), agreement(not wav2vec2["outliers"].dims)


def vision(vit):
    here, _, is_beyond_controls = _together(vit["removal"])
    alone = vit["removal"].table.query("removed in ('759', '187')")
    here += f". Found alone: {', '.join(alone.loc[is_found(alone), 'removed']) or 'neither'}"
    yield "ViT has two", here, agreement(is_beyond_controls, is_found(alone).all())


def refits(bert, gpt2_refit):
    for model, run in {"BERT": bert, "GPT-2": gpt2_refit}.items():
        for row in run["predicted_frequency"].refit.query("removed not in ('none', 'together')").to_dict("records"):
            yield f"{model}'s {row['removed']}", f"{row['damage']:.2f}", estimate(row, "undone", "z.0%")


def _unstudied(label: str, run):
    return label, f"{run['outliers'].provenance['intact_loss']:.2f}", _outliers(run["outliers"])


def gpt2_outliers(gpt2):
    yield _unstudied("GPT-2", gpt2)


def pythia_outliers(pythia):
    yield _unstudied("Pythia-160m", pythia)


def smollm2_outliers(smollm2):
    yield _unstudied("SmolLM2-135M", smollm2)


def distilbert_outliers(distilbert):
    yield _unstudied("DistilBERT", distilbert)


def minilm_outliers(minilm):
    yield _unstudied("all-MiniLM-L6-v2, by similarities", minilm)


def _massive(label: str, run):
    found, sinks = run["massive"], run["sinks"]
    if not found.dims:
        return label, "none", "", "", f"{sinks.rate:.0%}", "none"
    dims = f"{', '.join(map(str, found.dims))} ({found.table['value'].abs().max():,.0f})"
    losses, zero = ", ".join(f"{loss:.2f}" for loss in found.tests["loss"]), found.tests.iloc[1]
    zeroing = tested(zero) if zero["effect"] == "harmful" else zero["effect"]
    weights = ", ".join(f"[{row}, {column}] in layer {layer}" for layer, row, column in run["super_weights"].weights)
    return label, dims, losses, zeroing, f"{sinks.rate:.0%}, {sinks.rate_without:.0%}", weights or "none confirmed"


def massive(gpt2_massive, smollm2_massive, pythia_massive, modernbert_massive, t5_massive):
    yield _massive("GPT-2's values", gpt2_massive)
    yield _massive("SmolLM2-135M's values", smollm2_massive)
    yield _massive("Pythia-160m's values", pythia_massive)
    yield _massive("ModernBERT's values", modernbert_massive)
    yield _massive("flan-t5-small's values", t5_massive)
