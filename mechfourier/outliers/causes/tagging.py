"""The parts of speech of what a model predicts once it has lost its outliers, each judged inside its own text."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, MissingExtraError, import_extra
from mechfourier.core.result import Result
from mechfourier.core.verdicts import listed
from mechfourier.outliers.causes.predictions import TESTS, counted, shifts_beside_draws, weigh_predictions
from mechfourier.outliers.dimensions.trials import NONE, removal_verdicts, spoken
from mechfourier.plots import charts
from mechfourier.study import CONTROL_EXAMPLES, Scores, Study

Word = tuple[int, int, str]
Tagger = Callable[[str], Iterable[Word]]
"""From a text to its words, each as (first character, one past its last, tag)."""
_ONE_IN = 7
"""So few of a decoder's predictions are put into its text, which is as many as an encoder has masks."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PredictionTags(Result):
    """For what is `removed`: the `share` of predictions with each `tag`, and its `shift` from the intact model's.

    Attributes:
        p_values: For each removal, how often a control makes any tag gain as much as its best one, and the verdict.
        draws: That largest `shift` under every draw of each control, after the real one on the same examples.
    """

    title = "Parts of speech of the predicted tokens"
    glossary: ClassVar = {
        "tag": ("label", "The part of speech that gains most."),
        "share": ("share", "The share of predictions with this tag."),
        "shift": ("share", "The change in that share from the intact model, in percentage points."),
    }

    p_values: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best = self.overview()
        gains = [
            f"{row.tag} ({row.shift:+.1%}) without {spoken(row.removed)}" for row in best.itertuples() if row.shift > 0
        ]
        if not gains:
            return "No removal makes any part of speech more common."
        return f"The part of speech that gains most is {listed(gains)}. {removal_verdicts(best)}"

    def overview(self) -> pd.DataFrame:
        """For each removal, the tag that gains most."""
        changed = self.table[self.table["removed"] != NONE]
        best = changed.loc[changed.groupby("removed", sort=False)["shift"].idxmax()]
        return best.merge(self.p_values, on="removed")

    def figure(self) -> Figure:
        changed, labels = self.table[self.table["removed"] != NONE], {"shift": "change in the share of predictions"}
        return charts.chart(
            "bar", changed, "tag", "shift", color="removed", labels=labels, percent=True, title=self.title
        )

    def figures(self) -> list[Figure]:
        label, title = "largest gain of any part of speech", "The largest gain, beside its controls"
        return [
            self.figure(),
            *shifts_beside_draws(self.overview(), self.draws, label=label, title=title, percent=True),
        ]


def prediction_tags(
    model: Any,
    texts: Any,
    dims: Indices,
    *,
    tagger: Tagger | None = None,
    controls: int | None = None,
    test_each: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PredictionTags:
    """The parts of speech of what is predicted, tagged inside its own text, with and without the dimensions.

    A decoder predicts every token, so only every seventh of its predictions is put into the text.

    Args:
        model: A masked or causal language model in TransformerLens, with unfolded weights.
        texts: The texts in which tokens are predicted.
        dims: The dimensions to remove from every layer, as `zero_dims` does.
        tagger: A function from a text to its words, each as `(first character, one past the last, tag)`. By default,
            `spacy_tagger()`.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length.
            By default they come in rounds, until the verdict can be given.
        test_each: Whether each dimension alone gets controls too, or only all of them together.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks and the controls.
    """
    if not callable(tagger := tagger or spacy_tagger()):
        raise InputError("tagger= takes a function from a text to its words, such as mf.outliers.spacy_tagger().")
    study = Study(model, texts, sample=sample, max_tokens=max_tokens, seed=seed)
    tags = cache(partial(tags_of, study.parts.tokenizer, tagger))  # Most draws leave a text's predictions as they were.
    step, ahead = (_ONE_IN, 1) if study.parts.head == "causal" else (1, 0)
    pieces = {len(own): list(map(tuple, own.token_ids)) for own in (study, study.at_most(CONTROL_EXAMPLES))}

    def tagged(scores: Scores) -> list[Counter[str]]:
        rows = scores["tokens"].long().tolist()
        filled = ([(place + ahead, token - 1) for place, token in enumerate(row) if token][::step] for row in rows)
        return [tags(ids, tuple(own)) for ids, own in zip(pieces[len(rows)], filled, strict=True)]

    def measure(scores: Scores, intact: Scores) -> dict[str, Any]:
        after, before = tagged(scores), tagged(intact)
        names = sorted(set().union(*after))
        gains = counted(after, names) - counted(before, names)
        best = gains[:, gains.sum(0).argmax()]
        return {"statistic": best * scores.count.sum() / sum(map(Counter.total, after)), "categories": after}

    _, tests, fields = weigh_predictions(study, dims, measure, "tag", controls, test_each)
    return PredictionTags(p_values=tests[1:][["removed", *TESTS]].reset_index(drop=True), **fields)


@cache
def spacy_tagger(name: str = "en_core_web_sm") -> Tagger:
    """A tagger for `prediction_tags` that gives a spaCy model's universal part-of-speech tags.

    Args:
        name: The name of an installed spaCy model.
    """
    try:
        pipeline = import_extra("spacy", "spacy").load(name, exclude=["parser", "ner", "lemmatizer"])
    except OSError as error:
        raise MissingExtraError(f"spaCy has no model {name!r}. Run python -m spacy download {name}.") from error
    return lambda text: [(word.idx, word.idx + len(word), word.pos_) for word in pipeline(text)]


def tags_of(
    tokenizer: Any, tagger: Tagger, original: Sequence[int], predicted: Sequence[tuple[int, int]]
) -> Counter[str]:
    """The tags of the words in which some predictions end, once each (position, token) is put into the text."""
    filled = dict(predicted)
    ids = [filled.get(place, token) for place, token in enumerate(original)]

    def text_up_to(end: int) -> str:
        return tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False).rstrip()

    words, tags = list(tagger(text_up_to(len(ids)))), []
    for place in filled:
        end = len(text_up_to(place + 1))
        is_written = bool(tokenizer.decode([ids[place]], skip_special_tokens=True).strip())
        tags.append(next((tag for start, stop, tag in words if is_written and start < end <= stop), "no word"))
    return Counter(tags)
