"""`mf.evaluate`, `mf.activations` and `mf.sweep`: a study and one question, in one call."""

from collections.abc import Mapping
from typing import Any

from mechfourier.core.edit import Indices, Sites
from mechfourier.core.errors import InputError
from mechfourier.data.spelling import Numbers
from mechfourier.engine.states import Activations
from mechfourier.models import hub
from mechfourier.study.metrics import Metric
from mechfourier.study.score import Score
from mechfourier.study.study import Study
from mechfourier.study.sweep import Sweep
from mechfourier.study.weighing import CONTROL_EXAMPLES


def evaluate(
    model: Any,
    data: Any,
    *,
    metric: Metric | None = None,
    numbers: Numbers = None,
    decode: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Score:
    """Score a model, under whatever `patched` has made active.

    Texts are scored by masked-LM loss on an encoder and next-token loss on a decoder; labelled data by its labels;
    anything else by divergence from the intact model.

    Args:
        model: A TransformerLens model.
        data: Problems, a list of texts, labelled texts, images, audio, a `Path` or a `datasets` object.
        metric: "kl" or "agreement" with the intact model, or `metric(logits, targets)`, which gives one value for each
            row: a problem's first answer token, a scored token, or a labelled example. It may also take `rows`, their
            places in your data, and `intact`, the intact model's logits.
        numbers: For problems, the number space whose spelling the answers use.
        decode: For problems, decode even one-token answers until the number ends, so that "12" followed by "00"
            is not taken for 12. Longer answers always are.
        sample: For texts, images and audio, use this many pieces, drawn at random.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, and which tokens are masked.
    """
    return Study(model, data, numbers, sample, max_tokens, seed).evaluate(metric=metric, decode=decode)


def activations(
    model: Any,
    data: Any,
    *,
    sites: Sites = "resid",
    layers: Indices | None = None,
    positions: Any = "last",
    numbers: Numbers = None,
    max_tokens: int | None = None,
    skip_massive: bool = False,
) -> Activations:
    """Read activations in batches, under whatever `patched` has made active. Padding is never among them.

    Args:
        model: A TransformerLens model.
        data: Anything that `evaluate` takes. Texts are not masked.
        sites: One or several of the sites that `Intervention` lists, or "query", "key" or "value".
        layers: The layers to read. By default, all. The model is run no further than the last.
        positions: The tokens to read, as in `Intervention`. "last" is the prompt's own last token.
        numbers: For problems, the number space whose spelling their prompts use.
        max_tokens: Texts are split into pieces of at most this length. By default, the model's context.
        skip_massive: Leave out each token that holds a massive value in any layer. Every layer is then run.
    """
    study = Study(model, data, numbers, max_tokens=max_tokens)
    return study.activations(sites=sites, layers=layers, positions=positions, skip_massive=skip_massive)


def sweep(
    model: Any,
    data: Any,
    conditions: Mapping[Any, Any],
    *,
    controls: int | None = None,
    control_examples: int | None = CONTROL_EXAMPLES,
    metric: Metric | None = None,
    direction: str | None = None,
    numbers: Numbers = None,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Sweep:
    """Score a model under each of some conditions, beside the random controls that each has to beat.

    Conditions share passes, prefixes and the layers before their first change, so many cost far less than as many
    calls of `evaluate`. They all act on top of whatever `patched` has made active.

    Args:
        model: A TransformerLens model.
        data: Anything that `evaluate` takes.
        conditions: Maps each name to an intervention, or to a list of them that apply together. A list may also hold
            ordinary `(hook name, function)` pairs; that condition then runs by itself, and has no controls.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
            Each costs what a condition does, so survey many conditions with 0, or with `Study.survey`.
        control_examples: The draws are scored on this many evenly spaced examples, at least 64. None uses all.
        metric: "kl", "agreement" or a function, as in `evaluate`. Conditions are judged by it in place of the loss.
        direction: Which way that measure should move: "rise", "fall" or "either". By default it is harm for a removal,
            towards the source for a patch, and the predicted shift for steering. Where that is not known beforehand,
            as for the harm to a function of yours, it is "either".
        numbers: For problems, the number space of the answers and of every filter that names none. By default, the
            filters' own.
        sample: For texts, images and audio, use this many pieces, drawn at random.
        max_tokens: Texts are split into pieces of at most this length, as in `evaluate`.
        seed: Fixes the controls, the sample and the masks.
    """
    study = Study(model, data, numbers, sample, max_tokens, seed)
    return study.sweep(
        conditions, controls=controls, control_examples=control_examples, metric=metric, direction=direction
    )


def tokenizer_of(model: Any) -> tuple[Any, bool]:
    """A tokenizer, and whether its prompts start with a BOS token. No weights are loaded for it.

    Args:
        model: A TransformerLens model, a tokenizer, or the name of a model on the hub.
    """
    if hasattr(model, "hook_dict"):
        parts = Study(model).parts
        return parts.tokenizer, parts.prepends_bos
    tokenizer = hub.resolve(model).preprocessor() if isinstance(model, str) else model
    if not hasattr(tokenizer, "decode"):
        raise InputError(f"Expected a model, a tokenizer or a model's name, but got {type(tokenizer).__name__}.")
    return tokenizer, hub.prepends_bos(tokenizer)
