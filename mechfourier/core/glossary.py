"""What the columns of results mean. A class's own `glossary` comes before anything here."""

from mechfourier.core.kinds import is_ours
from mechfourier.core.reading import ANY_OTHER, Glossary

COMMON: Glossary = {
    "accuracy": ("share", "The share of predictions that are right."),
    "accuracy_change": ("share", "The change in accuracy from the intact model, on the same data."),
    "condition": ("label", "What was done to the model."),
    "dim": ("label", "The hidden dimension, counting from 0."),
    "head": ("label", "The attention head, counting from 0."),
    "layer": ("label", "The layer, counting from 0."),
    "loss": ("number", "The mean loss. Lower is better."),
    "model": ("label", "The model's name."),
    "neuron": ("label", "The MLP neuron, counting from 0."),
    "p_value": ("p_value", "How often chance alone would give as much. A finding needs 0.05 or less."),
    "period": ("label", "After how many numbers the wave repeats."),
    "position": ("label", "The token's place in its input, counting from 0."),
    "site": ("label", "Where in the model: attn is attention's output, mlp the MLP's, and resid the residual stream."),
}
"""These apply to every result, a user's too."""

_OURS: Glossary = {
    "component": ("label", "The wave's index: how many times it repeats across the number space."),
    "control": ("label", "Whether the row is a random control."),
    "damage": ("change", "The rise in loss over the intact model, in nats, on the same data."),
    "loss": ("number", "The mean cross-entropy, in nats. Lower is better."),
    "modulus": ("label", "Numbers are compared by their remainder after division by this."),
    "outlier": ("verdict", "Whether removal raises the loss past the threshold, and clearly more than by chance."),
    "problems": ("count", "How many problems were scored."),
    "removed": ("label", "What was removed: none is the intact model, and random is the control."),
}
_WEIGHT_RULES: Glossary = {
    "both_layers": ("count", "In how many layers both its gain and its bias lie far from the others."),
    "both_rule": ("label", "Whether gain and bias both lie far out in at least half the layers (Kovaleva et al.)."),
    "either_layers": ("count", "In how many layers its gain or its bias lies far from the others."),
    "either_rule": ("label", "Whether gain or bias lies far out in more than three layers (Puccetti et al.)."),
}
_LAYER_OR_EMBEDDING: Glossary = {"layer": ("label", "The layer, counting from 0. Layer -1 is the embedding.")}
_SPECIAL_TOKENS: Glossary = {"special_tokens": ("label", "Whether special tokens, such as [CLS], are counted.")}

_BY_CLASS: dict[str, Glossary] = {
    "Anisotropy": {
        **_LAYER_OR_EMBEDDING,
        "anisotropy": ("number", "The mean cosine between the states of different tokens."),
        "without_dims": ("number", "That cosine with the chosen dimensions left out."),
        "without_random": ("number", "That cosine with as many random dimensions left out."),
        "share": ("share", "The chosen dimensions' part of the cosine."),
        "top_dim": ("label", "The dimension that adds most to the cosine."),
        "top_share": ("share", "The top dimension's part of the cosine."),
    },
    "AttentionCorrelation": {
        **_SPECIAL_TOKENS,
        "pearson": ("change", "The correlation of the dimension's magnitude with the attention that a token receives."),
    },
    "AttentionMaps": {
        "condition": ("label", "The model intact, without the chosen dimensions, or without as many random ones."),
        "strongest_bar": ("share", "The most attention that one token receives, on average."),
        "on_special": ("share", "The attention that special tokens receive."),
    },
    "Attribution": {
        "site": ("label", "What writes: the embedding, a layer's attention or MLP, or the readout's bias."),
        "logit": ("change", "What it adds to the answer's logit."),
        "margin": ("change", "What it adds to the answer's logit beyond what it adds to the mean number's."),
    },
    "Comparison": {"peak_periods": ("label", "The periods that stand out in the model's lens.")},
    "Damage": {"method": ("label", "How the dimensions were removed: zeroed, set to their mean, or clamped.")},
    "Emergence": {
        "checkpoint": ("label", "The checkpoint's name."),
        "outliers": ("label", "The checkpoint's own outlier dimensions."),
        "most_damaging": ("label", "The dimensions whose removal raises its loss most."),
        "together": ("change", "The rise in loss without all the dimensions that are followed."),
        "random": ("change", "The rise in loss without as many random dimensions."),
        ANY_OTHER: ("change", "The rise in loss without this dimension."),
    },
    "FrequencyCorrelation": {
        **_LAYER_OR_EMBEDDING,
        **_SPECIAL_TOKENS,
        "pearson": ("change", "The correlation of the dimension's magnitude with the token's count."),
        "spearman": ("change", "The correlation of their ranks."),
    },
    "FrequencyGeometry": {
        **_LAYER_OR_EMBEDDING,
        "rare": ("number", "The dimension's mean on rare tokens."),
        "frequent": ("number", "The dimension's mean on frequent tokens."),
        "distance": ("number", "The distance between the two groups' mean states, over all dimensions."),
        "share": ("share", "The dimension's part of the squared distance."),
    },
    "LayerAccuracy": {
        "exact": ("share", "How often the top number in the layer's residual is the answer."),
        "within_2": ("share", "How often it is within 2 of the answer."),
        "within_10": ("share", "How often it is within 10 of the answer."),
    },
    "LayerDamage": {"layer": ("label", "The one layer that loses it. A final norm counts as the one after the last.")},
    "LearningCurves": {
        "run": ("label", "The training run."),
        "split": ("label", "The problems on which the final model was scored."),
    },
    "NormWeights": _WEIGHT_RULES,
    "NumberLogits": {
        "attn": ("label", "The number that attention's output favours most."),
        "mlp": ("label", "The number that the MLP's output favours most."),
        "resid": ("label", "The top number in the residual stream after the layer."),
    },
    "Outliers": {
        **_WEIGHT_RULES,
        "screen": ("ratio", "Its squared gradient over the median dimension's. This nominates the candidates."),
        "largest": ("number", "Its largest magnitude in any block's output."),
        "emergent": ("label", "Whether it is large in many layers and at many positions (Dettmers et al.)."),
        "massive": ("label", "Whether it exceeds 100 and is 1,000 times the median activation (Sun et al.)."),
        "rogue_share": ("share", "Its largest part of a layer's mean cosine (Timkey and van Schijndel)."),
    },
    "PositionProfile": {
        "size": ("number", "The dimension's root mean square in the position embeddings."),
        "over_median": ("ratio", "That size over the median dimension's."),
        "rank": ("label", "Its place among all dimensions, largest first."),
        "largest_at": ("label", "The position where it is largest."),
    },
    "PredictionFrequency": {
        "log10_count": ("number", "The mean log10 of the predicted tokens' counts in the corpus."),
        "shift": ("change", "Its change from the intact model. Above 0, predictions become more frequent tokens."),
        "coverage": ("share", "The share of predictions that have a count."),
    },
    "PredictionTags": {
        "tag": ("label", "The part of speech that gains most."),
        "share": ("share", "The share of predictions with this tag."),
        "shift": ("share", "The change in that share from the intact model, in percentage points."),
    },
    "Reconstruction": {
        "k": ("label", "How many waves are summed, largest first."),
        "band": ("label", "Low for a long period, and high for a short one."),
        "magnitude": ("number", "The wave's amplitude in the final logits."),
        "prediction": ("label", "The top number of the sum so far."),
    },
    "RemovalTable": {
        "measure": ("label", "The task, split and metric. Scores are percentages, as mean ± spread over seeds."),
        "none": ("label", "The score of the intact model."),
        "together": ("label", "The score without all the dimensions."),
        "random": ("label", "The score without as many random dimensions."),
        ANY_OTHER: ("label", "The score with this removed."),
    },
    "SchemeComparison": {
        "scheme": ("label", "How the corpus was cut and sampled for pre-training."),
        "outlier": ("verdict", "Whether the dimensions are outliers, or only the model's two most damaging."),
        "score": ("share", "The score after fine-tuning."),
    },
    "Score": {
        "prompt": ("label", "What the model was given."),
        "answer": ("label", "The right answer."),
        "output": ("label", "What the model wrote."),
        "prediction": ("label", "What the model predicted. For a problem, it is empty if that was no number."),
        "error": ("label", "The prediction less the answer."),
        "correct": ("verdict", "Whether the prediction is right."),
        "loss": ("number", "The example's loss, in nats. These are the examples where it is highest."),
        "example": ("label", "The example's place in the data, counting from 0."),
        "scored": ("count", "How many of its tokens or labels were scored."),
        "metric": ("number", "The value of your own metric."),
    },
    "Spectra": {
        "magnitude": ("number", "The wave's amplitude, averaged over what was read."),
        "excess": ("ratio", "The magnitude over the background that is expected at this period."),
        "p_value": ("p_value", "How often chance alone would give such a peak anywhere in these spectra."),
        "base_period": ("label", "The longer period of which this wave is a harmonic, or else its own."),
        "harmonic": ("label", "How many times the wave repeats within its base period."),
        "constant": ("number", "The part of the amplitude that all prompts share."),
        "varying": ("number", "The part of the amplitude that differs between prompts."),
        "tracking": ("number", "How well the varying part moves with the answer, from 0 to 1."),
        "crest_offset": ("change", "How far beyond the answer the moving wave crests."),
    },
}


def glossary_of(kind: type) -> Glossary:
    """Every description that applies to a class of result. A subclass's takes the place of its base's."""
    glossary = dict(COMMON)
    if any(is_ours(base) and base.__name__ != "Result" for base in kind.__mro__):
        glossary.update(_OURS)
    for base in reversed(kind.__mro__):
        if is_ours(base):
            glossary.update(_BY_CLASS.get(base.__name__, {}))
        glossary.update(vars(base).get("glossary", {}))
    return glossary
