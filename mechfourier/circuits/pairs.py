"""Problems and their sources, lined up token by token as far as the first at which their answers differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechfourier.core.edit import OPERANDS, EveryToken, as_positions, listed_positions
from mechfourier.core.errors import InputError
from mechfourier.data import Problems
from mechfourier.study import Batch, Numbers, Study, Tally

Position = int | str
Spans = dict[Position, list[tuple[int, int]]]
"""For each position, the `(start, stop)` of its tokens in each row."""


@dataclass(frozen=True)
class Side:
    """One side of the pairs: a study of token ids, and where the traced positions stand in them."""

    study: Study
    spans: Spans

    def at(self, position: Position, batch: Batch) -> Bool[Tensor, " vector"]:
        """Which of a batch's vectors stand at a position."""
        start, stop = torch.tensor(self.spans[position])[batch.examples[batch.owners]].T
        return (start <= batch.positions) & (batch.positions < stop)


@dataclass(frozen=True)
class Pairs:
    """Each prompt goes on with the tokens that both answers start with, so that its next token tells them apart.

    Attributes:
        tokens: The tokens whose logits make each pair's gap.
        weights: What each of those logits counts for.
    """

    problems: Side
    sources: Side
    tokens: Int[Tensor, "pair token"]
    weights: Float[Tensor, "pair token"]

    def __len__(self) -> int:
        return len(self.problems.study)

    @property
    def positions(self) -> list[Position]:
        return list(self.problems.spans)

    def take(self, places: Sequence[int]) -> "Pairs":
        problems, sources = (replace(side, study=side.study.take(places)) for side in (self.problems, self.sources))
        return replace(self, problems=problems, sources=sources)

    def gap(self, logits: Tensor, _targets: Tensor, rows: Tensor) -> Float[Tensor, " row"]:
        """The logit of the source's answer less that of the problem's own, or one wave's part in that."""
        return (logits.gather(1, self.tokens[rows].to(logits.device)) * self.weights[rows].to(logits)).sum(1)

    def follows(self, logits: Tensor, _targets: Tensor, rows: Tensor) -> Bool[Tensor, " row"]:
        return logits.argmax(-1).cpu() == torch.tensor(self.sources.study.data.answers)[rows]


def span_name(position: Position) -> str:
    """What the lined-up prompts call a position."""
    return str(position) if position in ("last", "all") else f"at {position}"


def lined_up(
    model: Any, problems: Any, sources: Any, positions: Any, numbers: Numbers, seed: int, period: float | None = None
) -> Pairs:
    if not isinstance(problems, Problems) or not isinstance(sources, Problems):
        raise InputError("A trace takes two mf.Problems: the problems, and for each a source with another answer.")
    if len(problems) != len(sources) or not len(problems):
        raise InputError(
            f"There are {len(problems):,} problems and {len(sources):,} sources. Give one source for each."
        )
    listed = [position for position in listed_positions(as_positions(positions)) if isinstance(position, int | str)]
    if not listed:
        raise InputError("A trace needs a name for positions that differ by row. Give them as spans= of the problems.")
    studies = [Study(model, own, numbers) for own in (problems, sources)]
    answers = list(zip(*(study.answer_ids for study in studies), strict=True))
    shared = [_shared_length(ours, theirs, row) for row, (ours, theirs) in enumerate(answers)]
    sides, tokens = [], []
    for study in studies:
        rows = [[*ids, *own[:count]] for ids, own, count in zip(study.token_ids, study.answer_ids, shared, strict=True)]
        tokens.append([own[count] for own, count in zip(study.answer_ids, shared, strict=True)])
        spans: Spans = {position: _spans_of(study, rows, position) for position in listed}
        named = {span_name(position): own for position, own in spans.items() if position not in ("last", "all")}
        sides.append(Side(Study(model, Problems.from_tokens(rows, tokens[-1], spans=named), seed=seed), spans))
    _check_sizes(sides[0].spans, sides[1].spans)
    both = torch.tensor(tokens).T
    if period is None:
        return Pairs(sides[0], sides[1], both, torch.tensor([-1.0, 1.0]).expand(both.shape))
    ids = torch.tensor(studies[0].numbers.token_ids)
    return Pairs(sides[0], sides[1], ids.expand(len(both), -1), _wave_weights(both, ids, period))


def _wave_weights(answers: Int[Tensor, "pair 2"], ids: Int[Tensor, " n"], period: Any) -> Float[Tensor, "pair n"]:
    """Fit one wave to the numbers' logits, and take its height at the source's answer less that at the problem's."""
    if not isinstance(period, Real) or not 2 <= float(period) <= len(ids):
        raise InputError(f"period={period!r} must be a number from 2 to {len(ids)}, the size of the number space.")
    if not torch.isin(answers, ids).all():
        raise InputError("period= needs answers whose first differing tokens are all in the number space.")
    angles = 2 * torch.pi * torch.arange(len(ids), dtype=torch.float64) / float(period)
    waves = torch.stack([angles.cos(), angles.sin()], dim=1)
    waves -= waves.mean(0)
    ours, theirs = waves[(answers.T[..., None] == ids).int().argmax(-1)]
    if torch.allclose(ours, theirs):
        raise InputError(f"The wave of period {period:g} is the same at both answers of every pair. Give other pairs.")
    return ((theirs - ours) @ torch.linalg.pinv(waves, rtol=1e-7)).float()


def _shared_length(ours: Sequence[int], theirs: Sequence[int], row: int) -> int:
    for count, (first, second) in enumerate(zip(ours, theirs, strict=False)):
        if first != second:
            return count
    raise InputError(
        f"In pair {row} the two answers are the same, or one is the start of the other, so no token tells them apart. "
        "Give each problem a source with another answer."
    )


def _spans_of(study: Study, rows: list[list[int]], position: Any) -> list[tuple[int, int]]:
    if position in ("last", "all"):
        return [(len(ids) - 1 if position == "last" else 0, len(ids)) for ids in rows]

    def bounds(batch: Batch) -> Tally:
        return Tally(items={"spans": [(int(own[0]), int(own[-1]) + 1) for own in batch.by_row(batch.positions)]})

    whole = EveryToken(position) if position in OPERANDS else position
    return study.total(bounds, sites="embed", positions=[whole], label="Lining up").items["spans"]


def _check_sizes(ours: Spans, theirs: Spans) -> None:
    for position in ours:
        for row, pair in enumerate(zip(ours[position], theirs[position], strict=True)):
            first, second = (stop - start for start, stop in pair)
            if first != second:
                raise InputError(
                    f"Pair {row} cannot be lined up: at the position {position!r} the problem has {first} tokens, and "
                    f"its source {second}. Choose sources that are written in as many tokens, or other positions."
                )
