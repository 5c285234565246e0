"""Prompts for a decoder, which are scored from their last token on."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from mechfourier.core.edit import OPERANDS, ByRow, Condition, EveryToken, Point, Position, Positions
from mechfourier.core.errors import InputError
from mechfourier.core.options import current_options
from mechfourier.data.prefix_tree import even_runs, new_tokens
from mechfourier.data.tokenizing import pad
from mechfourier.engine.batch import Batch, Track
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.reuse import prefix_store
from mechfourier.engine.shortcuts import PLAIN, Plan, padded_batches, token_budget
from mechfourier.models.backends import Backend
from mechfourier.models.backends.prefixes import Packing, Prefixes, Rows, tree_size
from mechfourier.models.forward import read
from mechfourier.models.layout import SHARED, Known, Layout, Pass, check_position, own_indices, unknown_position


class Prompts(Dataset["PromptBatch"]):
    """Rows of token ids.

    Args:
        backend: The decoder.
        rows: The prompts.
        spans: Finds the tokens of an operand or another span in each prompt. It is called only if one is used.

    Attributes:
        gaps: How many tokens at the end of each row follow its prompt. They are the space before an answer, which is
            read past, but which a model that is scored has to write for itself.
    """

    usual_positions = "last"
    _columns: tuple[str, ...] = ("origin", "rows", "gaps")

    def __init__(
        self, backend: Backend, rows: Rows, spans: Callable[[str], Sequence[Sequence[int]]] | None = None
    ) -> None:
        super().__init__(backend, len(rows), range(len(rows)))
        self.rows, self.gaps, self._spans = [list(row) for row in rows], [0] * len(rows), spans
        self._after: dict[int, Sequence[int]] | None = None

    def as_written(self, after: Rows | None = None) -> Self:
        """The prompts with no space after them, and so read at their own last token. Or with these tokens."""
        bare = copy.copy(self)
        bare.rows, bare.gaps = [self.prompt(row) for row in range(len(self))], [0] * len(self)
        bare._after = None if after is None else dict(zip(self.origin, after, strict=True))
        return bare

    def prompt(self, row: int) -> list[int]:
        return self.rows[row][: len(self.rows[row]) - self.gaps[row]]

    def token_rows(self) -> Rows:
        if self._after is None:
            return self.rows
        return [[*row, *self._after[example]] for row, example in zip(self.rows, self.origin, strict=True)]

    def fingerprint(self) -> object:
        return self.origin, self.rows

    def prompt_lengths(self) -> list[int]:
        return [len(row) for row in self.rows]

    def indices_of(self, position: Position, row: int) -> Sequence[int]:
        """Where a position's tokens stand in one prompt."""
        length = len(self.rows[row]) - self.gaps[row]
        if isinstance(position, int):
            check_position(position, length)
            return [position % length]
        if isinstance(position, ByRow):
            return own_indices(position, self.origin[row], self.size, length)
        if position == "last":
            return range(length - 1, len(self.rows[row]))
        if self._spans is None:
            raise unknown_position(position)
        tokens = self._spans(position.name if isinstance(position, EveryToken) else position)[self.origin[row]]
        return tokens[-1:] if position in OPERANDS else tokens

    def shared_length(self, plan: Plan, row: int) -> int:
        """How many of a prompt's tokens no edit or reading tells from another prompt's."""
        return min(index for position in {"last", *plan.own_positions} for index in self.indices_of(position, row))

    def batch(self, rows: list[int], plan: Plan = PLAIN, positions: Positions | None = None) -> "PromptBatch":
        batch = PromptBatch(self, rows, plan, positions or self.usual_positions)
        return batch if self._after is None else batch.followed_by([self._after[self.origin[row]] for row in rows])

    def batches(self, plan: Plan) -> list[list[int]]:
        if plan.prefixes is not None and plan.prefixes.packs:
            shared = [self.shared_length(plan, row) for row in range(len(self))]
            if min(shared) > 0:
                return self._tree_batches(shared)
        return padded_batches(self.backend, self.prompt_lengths(), reorder=plan.trims)

    def _tree_batches(self, shared: list[int]) -> list[list[int]]:
        """Neighbours in dictionary order, as many as fit the token budget once they are packed."""
        order = sorted(range(len(self)), key=self.rows.__getitem__)
        in_prefixes = new_tokens([self.rows[row][: shared[row]] for row in order])
        added = [count + len(self.rows[row]) - shared[row] for count, row in zip(in_prefixes, order, strict=True)]
        budget, lengths = token_budget(self.backend), self.prompt_lengths()
        size = tree_size(self.backend.d_model, max(lengths), budget)
        repeated = (sum(lengths) - sum(added)) / len(self)  # What each tree has to compute again.
        runs = even_runs([1, *added[1:]], math.ceil(budget * size / (size + repeated)))
        most = current_options().batch_size or len(self)
        return [[order[i] for i in run[start : start + most]] for run in runs for start in range(0, len(run), most)]


class PromptBatch(Batch):
    """Some prompts. Its logits have a row for each, from the token that predicts its answer.

    Attributes:
        after: The tokens that follow each prompt.
    """

    dataset: Prompts

    def __init__(self, prompts: Prompts, rows: list[int], plan: Plan, positions: Positions) -> None:
        super().__init__(prompts, rows, plan, positions)
        self._tokens = [prompts.prompt(row) for row in rows]
        self.after: Rows = [prompts.rows[row][len(prompt) :] for row, prompt in zip(rows, self._tokens, strict=True)]
        self._is_followed = False
        self._tracks: dict[str, Track] = {}
        self._shared = _SharedStarts(prompts, rows, plan)

    def followed_by(self, after: Rows) -> "PromptBatch":
        """The same prompts with these tokens after them, and logits from each prompt's own last token on.

        The two batches share their prefixes' keys and values.
        """
        if not any(after) and not any(self.after):
            return self
        longest = max(len(prompt) + len(own) for prompt, own in zip(self._tokens, after, strict=True))
        if longest > self.backend.context:
            raise InputError(f"A prompt and its answer do not fit the context of {self.backend.context} tokens.")
        longer = copy.copy(self)
        longer.after, longer._is_followed, longer._tracks, longer.known = after, True, {}, Known(self.known.indices)
        if self.backend.prefixes(longest) is None:  # These tokens may reach beyond a sliding window.
            longer._shared = _SharedStarts(self.dataset, self.rows, PLAIN)
        return longer

    @property
    def key(self) -> Hashable:
        if not self.plan.trims:
            return None
        prompts, named = self.dataset, self.plan.own_positions - {"all"}
        places = frozenset((own, row, *prompts.indices_of(own, row)) for own in named for row in self.rows)
        examples = [prompts.origin[row] for row in self.rows]
        return *zip(examples, map(tuple, self._tokens), map(tuple, self.after), strict=True), places, self._is_followed

    def last_row(self) -> "PromptBatch":
        alone = self.dataset.batch(self.rows[-1:], PLAIN, self.positions)
        return alone.followed_by(self.after[-1:]) if self._is_followed else alone

    def track(self, condition: Condition) -> Track:
        self.pair([condition])
        if (prefixes := self._shared.prefixes) is None or not self.plan.covers(condition):
            return self._kept("whole", self._whole)
        # Keys and values are worth keeping only if another pass will use them.
        reused = self.plan.several or self._is_followed
        if self.plan.changes_prefixes(condition) or not (reused or "opened" in vars(self._shared)):
            if prefixes.packs:
                return self._kept("together", partial(self._packed, prefixes.together))
            if self.plan.changes_prefixes(condition):
                return self._kept("whole", self._whole)
        return self._kept("tails", partial(self._packed, self._shared.opened.continued))

    def _kept(self, name: str, make: Callable[[], Pass]) -> Track:
        if name not in self._tracks:
            inputs = make()
            key = self.key and (self.key, name, None if name == "whole" else self._shared.key)
            self._tracks[name] = Track(inputs, inputs.main.numel(), "" if name == "whole" else name, key)
        return self._tracks[name]

    def _whole(self) -> Pass:
        tokens, mask = pad([[*prompt, *after] for prompt, after in zip(self._tokens, self.after, strict=True)], 0)
        owner = torch.arange(len(tokens))[:, None].expand_as(tokens)
        packing = Packing(tokens, {"attention_mask": mask}, Layout.of_mask(mask).index, owner)
        return self._pass(packing, examples=self._by_row(self.dataset.origin))

    def _packed(self, pack: Callable[[Rows, torch.dtype], Packing]) -> Pass:
        parts = zip(self._tokens, self._shared.lengths, self.after, strict=True)
        return self._pass(pack([[*prompt[start:], *after] for prompt, start, after in parts], self.backend.dtype))

    def _pass(self, packing: Packing, examples: Tensor | None = None) -> Pass:
        owner = packing.owner
        layout = Layout(
            packing.index,
            torch.tensor([len(prompt) for prompt in self._tokens])[owner],
            torch.where(owner >= 0, self._by_row(self.dataset.origin)[owner], SHARED),
            owner,
            self._by_row(self.dataset.gaps)[owner] if any(self.after) and not self._is_followed else None,
            self.known,
        )
        return Pass(packing.tokens, packing.options, layout, layout.select("last"), self.plan.trims, examples)

    def _by_row(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values[row] for row in self.rows])


class _SharedStarts:
    """A batch's prefixes, whose keys and values are computed when they are first needed."""

    def __init__(self, prompts: Prompts, rows: list[int], plan: Plan) -> None:
        self._prompts, self._rows, self._plan = prompts, rows, plan

    @cached_property
    def lengths(self) -> list[int]:
        return [self._prompts.shared_length(self._plan, row) for row in self._rows]

    @cached_property
    def key(self) -> tuple[tuple[tuple[int, ...], ...], int, int, bool]:
        """All that decides how they are packed: the arguments of `Prefixes`."""
        whole = [self._prompts.rows[row] for row in self._rows]
        starts = tuple(tuple(prompt[:length]) for prompt, length in zip(whole, self.lengths, strict=True))
        tail_length = math.ceil((sum(map(len, whole)) - sum(self.lengths)) / len(whole))
        return starts, tail_length, token_budget(self._prompts.backend), self._plan.several

    @cached_property
    def prefixes(self) -> Prefixes | None:
        if self._plan.prefixes is None or min(self.lengths) == 0:
            return None
        starts, tail_length, budget, reused = self.key
        return self._plan.prefixes(self._prompts.backend.model, starts, tail_length, budget, reused=reused)

    @cached_property
    def opened(self) -> Prefixes:
        """The prefixes, each run until the last layer has its keys and values."""
        backend = self._prompts.backend
        assert self.prefixes is not None
        for packing in self.prefixes.openings(backend.dtype, backend.device, prefix_store(backend)):
            layout = Layout(packing.index, packing.index + 1, torch.full_like(packing.index, SHARED))
            inputs = Pass(packing.tokens, packing.options, layout, shortcuts=True)
            read(backend, inputs, {Point("attn", backend.n_layers - 1): lambda _: None})
        return self.prefixes
