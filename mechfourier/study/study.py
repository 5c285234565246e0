"""`mf.Study`: a model and its data."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import SITES, Change, Indices, Point, Sites, as_list, as_positions, as_sites
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import provenance
from mechfourier.core.stats import evenly_spaced
from mechfourier.core.verdicts import check_controls
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.answers import competence_notes, spelling_notes
from mechfourier.engine.reuse import reusing
from mechfourier.engine.scoring import INTACT
from mechfourier.engine.states import Activations, mean_states
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.patching import steps_in
from mechfourier.interventions.quantization.calibration import input_maxima
from mechfourier.models.backends import backend_of
from mechfourier.models.readout import Readout, readout, require_linear_writers
from mechfourier.models.record import model_facts, settled, suspended
from mechfourier.study.activations import activations_of
from mechfourier.study.aims import Derive
from mechfourier.study.batch import Batch
from mechfourier.study.evidence import Evidence
from mechfourier.study.metrics import Metric
from mechfourier.study.reading import Reader, Reduce
from mechfourier.study.readouts import under_active_edits
from mechfourier.study.rows import Rows
from mechfourier.study.score import Score, score_of
from mechfourier.study.splits import set_aside
from mechfourier.study.sweep import Sweep
from mechfourier.study.trials import Binder, as_trial, trials_of
from mechfourier.study.weighing import CONTROL_EXAMPLES, Asked, Weighing

READABLE_SITES = (*SITES, "pattern", "query", "key", "value")


class Study:
    """A model and its data. Every analysis here is a function of one, and yours can be too.

    A study has rows: one for each problem, image or clip, and one for each piece of a text. It runs the model as it
    stands at each call, under whatever `patched` has made active.

    Args:
        model: A TransformerLens model.
        data: Problems, texts, labelled texts, images, audio, a `Path` or a `datasets` object. Without any, only the
            model's weights can be read.
        numbers: For problems, the number space of the answers and of every filter that names none. By default, the
            filters' own.
        sample: For texts, images and audio, use this many pieces, drawn at random.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample, the masks, the splits and the controls.

    Attributes:
        parts: The model's `Parts`: its sizes, sites and weights, by the same names whatever its kind.
    """

    def __init__(
        self,
        model: Any,
        data: Any = None,
        numbers: Numbers = None,
        sample: int | None = None,
        max_tokens: int | None = None,
        seed: int = 0,
    ) -> None:
        check_count("seed", seed, 0)
        self.model, self.parts, self.seed = model, backend_of(model), seed
        self.data: Any = list(data) if hasattr(data, "__next__") else data
        self._rows = Rows(self.parts, self.data, numbers, sample, max_tokens, seed)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Study({self.parts.name}, {'no data' if self.data is None else f'{len(self):,} rows'})"

    # What it holds.

    @property
    def rows(self) -> list[int]:
        """Its rows' places in the whole study, of which `take` and `split` give parts."""
        return self._rows.places()

    @property
    def examples(self) -> list[int]:
        """For each row, the place of its example in the data that you gave."""
        return self._rows.dataset().origin

    @property
    def token_ids(self) -> Sequence[Sequence[int]]:
        """Each row's tokens, as the model is given them, but for any masks."""
        if (rows := self._rows.dataset().token_rows()) is None:
            raise InputError(f"{self.parts.name} takes {self.parts.modality}, which has no tokens.")
        return rows

    @property
    def pixel_values(self) -> Tensor:
        """Each row's image as the model is given it, `[image, channel, height, width]`."""
        if self.parts.modality != "image":
            raise InputError(f"{self.parts.name} takes {self.parts.modality}, which has no pixels.")
        return self._rows.samples().media(self.examples)

    @property
    def prompts(self) -> list[str]:
        """Each problem's prompt, as it is tokenized."""
        return self._rows.problems().prompts

    @property
    def answers(self) -> list[Any]:
        """Each problem's answer, or the digit of it that is asked for."""
        return self._rows.problems().targets

    @property
    def answer_ids(self) -> list[list[int]]:
        """The tokens of each problem's answer."""
        return self._rows.problems().answer_ids

    @property
    def numbers(self) -> Spelling:
        """The number space: its `values`, and the `token_ids` that spell them."""
        return settled(self.parts, self._rows.asked_numbers())

    @property
    def objective(self) -> str:
        """What its loss measures, such as "answer", "next-token", "masked-LM", "label" or "divergence"."""
        return self._rows.dataset().objective

    @property
    def notes(self) -> list[str]:
        """Warnings about the data, for a result's notes."""
        return [] if self.data is None else list(dict.fromkeys(self._rows.dataset().notes))

    def provenance(self, **facts: Any) -> dict[str, Any]:
        """For a result: the model, what acts on it, the size of the data, the seed and the libraries' versions.

        Args:
            **facts: The analysis's own options.
        """
        own = model_facts(self.parts) if self.data is None else self._rows.facts(self._rows.dataset())
        return provenance(**own | facts)

    def readout(self, token_ids: Sequence[int], *, edited: bool = False) -> Readout:
        """The final norm and the unembedding as linear algebra. A model that this would misdescribe is refused.

        Args:
            token_ids: The tokens whose logits it gives.
            edited: Fold in what the active interventions do to the final norm's output.
        """
        intact = readout(self.parts, token_ids)
        return under_active_edits(self.parts, intact) if edited else intact

    def require_sum(self, site: str) -> None:
        """Refuse a model whose heads or neurons do not add up to what their module writes.

        Args:
            site: "head" or "neuron".
        """
        require_linear_writers(self.parts, site)

    def notes_on(self, top_tokens: Tensor) -> list[str]:
        """Warnings, if the model cannot do these problems or spells their answers in another way.

        Args:
            top_tokens: The top token after each problem's prompt.
        """
        problems = self._rows.problems()
        correct = top_tokens == torch.tensor([answer[0] for answer in problems.answer_ids])
        respelled = (problems.values_of(top_tokens) == torch.tensor(problems.targets)) & ~correct
        return competence_notes(self.parts, correct) + spelling_notes(respelled)

    def draws(self, count: int) -> Draws:
        """The randomness of some controls, from the study's seed.

        Args:
            count: How many draws each control gets.
        """
        return Draws(count, self.seed)

    def bare(self) -> AbstractContextManager[None]:
        """Within this `with` block, no intervention and no hook acts on the model."""
        return suspended(self.parts)

    def reusing(self) -> AbstractContextManager[None]:
        """Within this `with` block, no prefix runs twice, and sweeps share their intact pass and patches' sources.

        At most 1 GB is kept. Change no weight of the model meanwhile.
        """
        return reusing()

    def bind(self, condition: Any) -> list[Change]:
        """A condition as the changes that it makes to this model. They can stand wherever a condition can.

        Args:
            condition: An intervention, or a list of them.
        """
        with self._rows.in_their_numbers():
            return Binder(self.parts).bind(condition)

    def unscored(self, *, opening: int | None = None) -> "Study":
        """The study of the same data, only to be read: labels are ignored, and the pieces of a text do not overlap.

        Args:
            opening: Keep only this many tokens from the start of each text, special ones included. A text that is
                longer than the model's context has several starts.
        """
        return self._of(self._rows.unscored(opening))

    # Holding data out.

    def take(self, rows: Iterable[int]) -> "Study":
        """The study of some of the rows. They keep their places in your data, so patches and metrics still fit.

        Args:
            rows: Which of this study's rows, each at most once.
        """
        return self._of(self._rows.take(rows))

    def at_most(self, count: int | None) -> "Study":
        """The study of evenly spaced rows.

        Args:
            count: How many. None keeps all.
        """
        return self if count is None or count >= len(self) else self.take(evenly_spaced(len(self), count))

    def split(
        self, validation: Any = None, *, share: float | None = None, by: Sequence[Hashable] | None = None
    ) -> tuple["Study", "Study"]:
        """Rows to choose on, and others to test the choice on. They are drawn at random, by the study's seed.

        Rows that are alike stay on one side, and so do the pieces of a text, where there are enough texts for that.

        Args:
            validation: Other data to choose on, less any rows that this study has too. All of this study then tests.
            share: The share that chooses. By default a quarter, but up to a half where that would be under 32.
            by: A label for each row, such as its answer. Rows with the same label stay on one side.
        """
        if validation is not None:
            return self._of(self._rows.other(validation)), self
        aside, rest = set_aside(self._rows.dataset(), by, share, self.seed)
        return self.take(aside), self.take(rest)

    # Reading.

    def activations(
        self,
        *,
        sites: Sites = "resid",
        layers: Indices | None = None,
        positions: Any = "last",
        skip_massive: bool = False,
    ) -> Activations:
        """Read activations in batches, and keep them all. Padding is never among them, and texts are not masked.

        Args:
            sites: One or several of the sites that `Intervention` lists, or "query", "key" or "value".
            layers: The layers to read. By default, all. The model is run no further than the last.
            positions: The tokens to read, as in `Intervention`. "last" is the prompt's own last token.
            skip_massive: Leave out each token that holds a massive value in any layer. Every layer is then run.
        """
        if "pattern" in as_list("sites", sites):
            raise InputError(
                "A pattern grows with the square of the length, so it is not kept. Read it with Study.total."
            )
        return activations_of(self._rows, self._points(sites, layers), as_positions(positions), skip_massive)

    def total(
        self,
        function: Callable[[Batch], Any],
        *,
        sites: Sites | Iterable[Point] = "resid",
        layers: Indices | None = None,
        positions: Any = "last",
        gradient_of: Metric | None = None,
        logits: bool | Tensor = False,
        under: Mapping[Any, Any] | None = None,
        reduce: Reduce | None = None,
        by_query: bool = False,
        skip_massive: bool = False,
        label: str = "Reading",
    ) -> Any:
        """The sum of `function(batch)` over the data, in float64 and in flat memory.

        Args:
            function: Takes a `Batch`. It returns a tensor or a number, a dict or a tuple of those, or a `Tally`, which
                can also hold maxima and a value for each row. It may be run again on a batch, so it must have no side
                effects.
            sites: The sites to read: those that `Intervention` lists, "pattern", "query", "key" or "value". It may also
                list (site, layer) pairs.
            layers: The layers to read. By default, all. Without logits the model is run no further than the last.
            positions: The tokens to read, as in `Intervention`. Of a problem, "last" is the token that predicts its
                answer. Where the space before a number is a token of its own, that is the space.
            gradient_of: "loss", or a function as in `metric=`. `batch.gradient(site, layer)` is then the gradient of
                each example's total. Of a problem, that is the first answer token's. With k values for each row, the
                gradient is `[vector, k, ...]`.
            logits: Compute `batch.logits` too. With these or a gradient, an encoder's texts are masked. For
                problems, a tensor of booleans asks for those rows' logits alone.
            under: Maps names to conditions, which share their passes. The result then maps each name to its total.
            reduce: `reduce(point, x, batch)` shrinks each activation while the pass runs, so that the patterns of all
                the layers are never in memory together. The batch then holds what that returned.
            by_query: `reduce` gives one row for each query of a pattern, from that query alone. A long text's pattern
                is then computed a stretch of queries at a time, with the keys up to the stretch's end.
            skip_massive: Leave out each token that holds a massive value in any layer. A `reduce` must then give a row
                for each vector, and return "resid" as it is.
            label: For the progress bar.
        """
        conditions = {name: self.bind(own) for name, own in ({None: []} if under is None else under).items()}
        dataset = self._rows.dataset(conditions.values(), scored=logits is not False or gradient_of is not None)
        points, where = self._points(sites, layers), as_positions(positions)
        totals = Reader(dataset, points, where, logits, gradient_of, reduce, skip_massive, by_query).total(
            function, conditions, label
        )
        return totals[None] if under is None else totals

    def mean(
        self, *, sites: Sites | Iterable[Point] = "resid", layers: Indices | None = None, positions: Any = "last"
    ) -> dict[Point, Tensor]:
        """The mean activation at each (site, layer), in float64.

        Args:
            sites: The sites to read.
            layers: The layers to read. By default, all.
            positions: The tokens to average over.
        """
        return mean_states(self._rows.dataset(scored=False), self._points(sites, layers), as_positions(positions))

    def input_ranges(self, *, skip_massive: bool = False) -> dict[str, Tensor]:
        """For every linear layer, the head included, the largest magnitude in each channel of its input.

        An encoder's texts are masked as they are for scoring, unless the study is `unscored`.

        Args:
            skip_massive: Leave out each token that holds a massive value in any layer.
        """
        self.parts.require_unfolded("Measuring the linear layers' inputs")
        dataset, products = self._rows.dataset(), self.parts.linear_inputs()
        maxima = input_maxima(dataset, products, "Channel ranges", head=True, skip_massive=skip_massive)
        return {name: values.float() for name, values in maxima.items()}

    # Scoring.

    def evaluate(self, *, metric: Metric | None = None, decode: bool = False) -> Score:
        """Score the model. Without labels, and for a metric's `intact`, it is compared with the model with no hook.

        Args:
            metric: "kl" or "agreement", or `metric(logits, targets)`, which gives one value for each row: a problem's
                first answer token, a scored token, or a labelled example. It may also take `rows`, their places in your
                data, and `intact`, the intact model's logits.
            decode: For problems, decode even one-token answers until the number ends.
        """
        return score_of(self._rows.dataset(decode=decode, against_bare=True), metric, self._rows.is_part)

    def sweep(self, conditions: Mapping[Any, Any], **options: Any) -> Sweep:
        """Score the model under each of some conditions, beside the random controls that each has to beat.

        Args:
            conditions: Maps each name to an intervention, a list of them that apply together, or a `Trial`.
            **options: Those of `weigh`, such as `metric` and `controls`.
        """
        if not conditions:
            raise InputError("conditions= must map names to interventions, and it is empty.")
        options.setdefault("label", "Sweep")
        evidence = self.weigh(conditions, **options)
        steps = {str(name): steps_in(as_trial(own).condition) for name, own in conditions.items()}
        return Sweep.of(evidence, conditions={name: [_label(step) for step in own] for name, own in steps.items()})

    def weigh(
        self,
        conditions: Mapping[Any, Any],
        *,
        controls: int | None = None,
        control_examples: int | None = CONTROL_EXAMPLES,
        metric: Metric | None = None,
        measure: str | None = None,
        direction: str | None = None,
        observe: Mapping[str, Metric] | None = None,
        derive: Derive | None = None,
        baseline: Any = INTACT,
        sizes: bool = False,
        label: str = "Scoring",
    ) -> Evidence:
        """The work of `sweep`, as evidence for a result of your own.

        Args:
            conditions: Maps each name to an intervention, a list of them that apply together, or a `Trial`. A list may
                also hold ordinary `(hook name, function)` pairs; that condition then runs by itself, and is untested.
            controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
                0 draws none.
            control_examples: The draws are scored on this many evenly spaced rows, at least 64. None uses all.
            metric: "kl", "agreement" or a function, as in `evaluate`. Conditions are then judged by it.
            measure: Judge by this instead: "loss", "accuracy", or a name from `observe` or `derive`.
            direction: Which way the measure should move: "rise", "fall" or "either". By default that is harm for a
                removal, towards the source for a patch, and the predicted shift for steering. Where that is not known
                beforehand, as for the harm to a function of yours, it is "either".
            observe: Further functions like `metric`, by name. Their values may have more axes, and each row's total
                is kept in the scores.
            derive: `derive(name, scores, intact)` gives further values for each row, by name, from the scores of that
                condition or of one of its draws, and from the intact model's on the same rows. It may replace "loss".
            baseline: The condition that changes are measured from.
            sizes: Keep "squares" in each condition's scores: the squared lengths of its changes and of the vectors met.
            label: For the progress bar.
        """
        trials = trials_of(self.model, conditions, measure, direction)
        asked = Asked(controls, control_examples, metric, observe or {}, derive, baseline, sizes, label)
        with self._rows.in_their_numbers():
            return Weighing(self._rows, trials, asked).run()

    def survey(
        self, conditions: Mapping[Any, Any], *, top: int = 1, validation: Any = None, **options: Any
    ) -> tuple[Evidence, Evidence]:
        """Score many conditions on some rows, and test the strongest on the others. It returns the evidence of both.

        One finding among m conditions needs 20m − 1 draws, so this is the way to search all heads or all layers.

        Args:
            conditions: Maps each name to a condition, as in `weigh`.
            top: How many of them to test.
            validation: Other data for the survey. Without it, the study is split in half.
            **options: Those of `weigh`.
        """
        check_count("top", top)
        choosing, testing = self.split(validation, share=0.5)
        controls = options.pop("controls", None)
        check_controls(controls)
        surveyed = choosing.weigh(conditions, controls=0, **options)
        baseline = options.get("baseline", INTACT)
        chosen = {name: conditions[name] for name in [own for own in surveyed.strongest() if own != baseline][:top]}
        if baseline != INTACT:
            chosen[baseline] = conditions[baseline]
        return surveyed, testing.weigh(chosen, controls=controls, **options)

    def _of(self, rows: Rows) -> "Study":
        part = copy.copy(self)
        part._rows, part.data = rows, rows.data
        return part

    def _points(self, sites: Any, layers: Indices | None) -> tuple[Point, ...]:
        given = as_list("sites", sites)
        if all(isinstance(site, tuple) for site in given):
            points = tuple(Point(*site) for site in given)
        else:
            points = self.parts.points(as_sites(given, READABLE_SITES), layers)
        for point in points:
            self.parts.tap(point)
        return points


def _label(step: Any) -> str:
    return f"hook on {step[0]}" if isinstance(step, tuple) else getattr(step, "label", None) or repr(step)
