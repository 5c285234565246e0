"""What the columns of results mean. A class's own `glossary` comes before anything here."""

from mechfourier.core.kinds import is_ours
from mechfourier.core.reading import Glossary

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
    "p_value": ("p_value", "How often chance alone would give as much."),
    "q_value": ("p_value", "The p-value, allowing for the number of conditions. A finding needs 0.05 or less."),
    "period": ("label", "After how many numbers the wave repeats."),
    "position": ("label", "The token's place in its input, counting from 0."),
    "site": ("label", "Where in the model: attn is attention's output, mlp the MLP's, and resid the residual stream."),
}
"""These apply to every result, a user's too."""

_OURS: Glossary = {
    "component": ("label", "The wave's index: how many times it repeats across the number space."),
    "control": ("label", "The kind of random change that comes closest to doing as much."),
    "control_accuracy": ("share", "The mean accuracy of that control's draws."),
    "control_loss": ("number", "The mean loss of that control's draws."),
    "draws": ("count", "How many draws that control got."),
    "verdict": ("label", "Whether it beats its controls. Found needs a q-value of 0.05 or less."),
    "damage": ("change", "The rise in loss over the intact model, in nats, on the same data."),
    "frequency": ("label", "How many times the wave repeats round the circle of residues."),
    "loss": ("number", "The mean cross-entropy, in nats. Lower is better."),
    "modulus": ("label", "Numbers are compared by their remainder after division by this."),
    "outlier": ("verdict", "Whether removal raises the loss past the threshold, and clearly more than by chance."),
    "problems": ("count", "How many problems were scored."),
    "random": ("label", "Whether the row is of a random dimension or wave, which is measured for comparison."),
    "removed": ("label", "What was removed: none is the intact model, and random is the control."),
}

_BY_CLASS: dict[str, Glossary] = {
    "Attribution": {
        "site": ("label", "What writes: the embedding, a layer's attention or MLP, or the readout's bias."),
        "logit": ("change", "What it adds to the answer's logit."),
        "margin": ("change", "What it adds to the answer's logit beyond what it adds to the mean number's."),
    },
    "Comparison": {
        "peak_periods": ("label", "The periods that stand out in the model's lens."),
        "key_frequencies": ("label", "The frequencies with over 1% of the power in the model's last residual."),
    },
    "LayerAccuracy": {
        "exact": ("share", "How often the top number in the layer's residual is the answer."),
        "within_2": ("share", "How often it is within 2 of the answer."),
        "within_10": ("share", "How often it is within 10 of the answer."),
    },
    "NumberLogits": {
        "attn": ("label", "The number that attention's output favours most."),
        "mlp": ("label", "The number that the MLP's output favours most."),
        "resid": ("label", "The top number in the residual stream after the layer."),
    },
    "Reconstruction": {
        "k": ("label", "How many waves are summed, largest first."),
        "band": ("label", "Low for a long period, and high for a short one."),
        "magnitude": ("number", "The wave's amplitude in the final logits."),
        "prediction": ("label", "The top number of the sum so far."),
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
        "share": ("share", "The wave's share of its spectrum's power."),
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
