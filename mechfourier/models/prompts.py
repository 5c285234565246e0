"""Running prompts through a decoder and reading them from their last token on."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Edit, Point
from mechfourier.core.errors import warn
from mechfourier.core.options import current_options, options
from mechfourier.data.prefix_tree import even_runs, new_tokens
from mechfourier.data.tokenizing import pad
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import (
    Tally,
    is_out_of_memory,
    may_shortcut,
    over_batches,
    padded_batches,
    token_budget,
)
from mechfourier.models.devices import failing_together, require_same_work
from mechfourier.models.forward import Pass, Replay, can_replay, forward, pick, read
from mechfourier.models.hooks import RunningBatch, evaluating, record_of, setting
from mechfourier.models.layout import Layout
from mechfourier.models.precision import agree, widened
from mechfourier.models.prefixes import PackedPrefixes, PaddedPrefixes, Rows, can_share, tree_size

_CHECKED_PROMPTS = 4
_LONGEST_ANSWER = 24


@dataclass(frozen=True)
class Reading:
    """Logits and activations, in at least fp32: one row for each prompt's last token and each token after it."""

    logits: Any
    states: dict[Point, Tensor]

    def stacked(self, points: Sequence[Point]) -> Tensor:
        """[row, point, d_model], on the device of the last point."""
        device = self.states[points[-1]].device
        return torch.stack([self.states[point].to(device) for point in points], dim=1)

    def is_finite(self) -> bool:
        return all(bool(x.sum().isfinite()) for x in (self.logits, *self.states.values()) if x is not None)


@dataclass(frozen=True)
class _Plan:
    """The shortcuts that a run may take.

    Attributes:
        trims: Stop after the last layer that is read, and unembed only what is scored.
        shares: Compute a shared prefix once, and keep its keys and values.
        replays: Start at the first layer that a condition changes.
    """

    trims: bool
    shares: bool = False
    replays: bool = False


class PromptBatch:
    """Some prompts, ready to be run any number of times under different edits.

    Attributes:
        rows: Which of all the prompts these are.
    """

    def __init__(
        self, anatomy: Anatomy, prompts: Rows, rows: list[int], plan: _Plan, origin: Sequence[int] | None = None
    ) -> None:
        self.rows, self._plan = rows, plan
        self._origin = rows if origin is None else [origin[row] for row in rows]
        self._anatomy, self._prompts = anatomy, [prompts[row] for row in rows]
        self._prefixes: PackedPrefixes | PaddedPrefixes | None = None
        self._replays = {shared: Replay(anatomy) for shared in (True, False)}
        self._first_tails: Rows = ()

    def run(
        self,
        *,
        edits: Sequence[Edit] = (),
        points: Sequence[Point] = (),
        logits: bool | Tensor = True,
        after: Rows = (),
    ) -> Reading:
        """Run the prompts, each followed by its tokens in `after`, and read `points`.

        `logits` may be a mask of the prompts whose logits are wanted, since the unembedding is costly.
        """
        tails = [[prompt[-1], *(after[row] if after else ())] for row, prompt in enumerate(self._prompts)]
        if self._plan.shares and all(edit.positions in ("last", "all") for edit in edits):
            reading = self._read(tails, edits, points, logits, shared=True)
            if reading.is_finite():  # A NaN gets through an attention mask, and would spoil its whole tree.
                return reading
        return self._read(tails, edits, points, logits, shared=False)

    def _read(
        self, tails: Rows, edits: Sequence[Edit], points: Sequence[Point], logits: bool | Tensor, *, shared: bool
    ) -> Reading:
        states: dict[Point, Tensor] = {}
        self._first_tails = self._first_tails or tails
        new_prefixes = shared and any(edit.positions == "all" for edit in edits)
        replays = self._plan.replays and tails == self._first_tails and not new_prefixes
        with (
            self._continued(tails, edits) if shared else self._whole(tails) as inputs,
            self._replays[shared].running(edits, reads=bool(points)) if replays else nullcontext(),
        ):

            def reader(point: Point) -> Callable[[Tensor], None]:
                return lambda x: states.update({point: widened(pick(x, inputs.scored)).flatten(1)})

            readers = {point: reader(point) for point in points}
            if logits is False:
                read(self._anatomy, inputs, readers, edits=edits)
                return Reading(None, states)
            wanted: Any = inputs.scored
            wanted = wanted if logits is True else wanted.masked_scatter(wanted, logits)
            output = forward(self._anatomy, replace(inputs, scored=wanted), edits=edits, readers=readers)
        return Reading(widened(output), states)

    def _continued(self, tails: Rows, edits: Sequence[Edit]) -> Any:
        kind = PaddedPrefixes if self._anatomy.plain is None else PackedPrefixes
        prefixes = [prompt[:-1] for prompt in self._prompts]
        if everywhere := [edit for edit in edits if edit.positions == "all"]:
            return kind(self._anatomy, prefixes, everywhere).continued(tails)
        self._prefixes = self._prefixes or kind(self._anatomy, prefixes, ())
        return self._prefixes.continued(tails)

    @contextmanager
    def _whole(self, tails: Rows) -> Iterator[Pass]:
        rows = [[*prompt[:-1], *tail] for prompt, tail in zip(self._prompts, tails, strict=True)]
        tokens, mask = pad(rows, self._anatomy.tokenizer.pad_token_id or 0)
        layout = Layout(Layout.of_mask(mask).index, torch.tensor([[len(prompt)] for prompt in self._prompts]))
        with setting(record_of(self._anatomy.model), batch=RunningBatch(self._origin, mask.to(self._anatomy.device))):
            yield Pass(tokens, {"attention_mask": mask}, layout, layout.select("last", len(mask[0])), self._plan.trims)


def over_prompts(
    anatomy: Anatomy,
    prompts: Rows,
    work: Callable[[PromptBatch], Tally],
    description: str,
    *,
    trial: Sequence[Edit] = (),
    origin: Sequence[int] | None = None,
) -> Tally:
    """Total `work` over batches of prompts, sharing their prefixes wherever that is exact.

    Args:
        anatomy: The model.
        prompts: Token ids.
        work: Runs a batch, and tallies it.
        description: For the progress bar.
        trial: Edits like those that `work` uses, for the check of the shortcuts against a plain run.
        origin: For each prompt, its row in what the user passed, where some were left out.
    """
    require_same_work(anatomy, lambda: [prompts, [edit.label for edit in trial]])
    with failing_together(anatomy):
        plan = _checked(anatomy, prompts, trial, _exact_shortcuts(anatomy, prompts, trial))
    if plan.shares and anatomy.plain is not None:
        batches = _tree_batches(anatomy, prompts)
    else:
        batches = padded_batches(anatomy, [len(prompt) for prompt in prompts], reorder=plan.trims)
    return over_batches(
        anatomy, batches, lambda rows: work(PromptBatch(anatomy, prompts, rows, plan, origin)), description
    )


def _exact_shortcuts(anatomy: Anatomy, prompts: Rows, trial: Sequence[Edit]) -> _Plan:
    trims, lengths = may_shortcut(anatomy), [len(prompt) for prompt in prompts]
    if not trims or len(prompts) <= _CHECKED_PROMPTS:  # The check would cost more than so few prompts do.
        return _Plan(trims)
    shares = (
        min(lengths) > 1
        and all(edit.positions in ("last", "all") for edit in (*record_of(anatomy.model).edits, *trial))
        and can_share(anatomy, max(lengths) + _LONGEST_ANSWER)
    )
    return _Plan(trims, shares, replays=bool(trial) and can_replay(anatomy))


def _checked(anatomy: Anatomy, prompts: Rows, trial: Sequence[Edit], plan: _Plan) -> _Plan:
    """The plan, if it gives the first prompts the logits that a plain run does."""
    if not (plan.shares or plan.replays):
        return plan
    first = prompts[:_CHECKED_PROMPTS][: current_options().batch_size]
    fast, plain = (PromptBatch(anatomy, first, list(range(len(first))), each) for each in (plan, _Plan(trims=True)))
    # As in a real batch, there are several trees, and answers of unequal length.
    after = [prompt[-1:] if row % 2 and len(prompt) < anatomy.context else [] for row, prompt in enumerate(first)]
    try:
        with evaluating(anatomy), options(batch_tokens=1 + sum(new_tokens(first)[1:]) // 3):
            if plan.replays:
                fast.run(after=after)
            logits = fast.run(edits=trial, after=after).logits
            with options(fast=False):
                if agree(logits, plain.run(edits=trial, after=after).logits, anatomy.dtype, up_to_constant=True):
                    return plan
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        warn("There is too little memory to check the shortcuts, so every prompt is run whole, which is slower.")
        return _Plan(trims=True)
    warn("The shortcuts changed the logits of the first prompts, so all are run plainly, which is slower.")
    return _Plan(trims=False)


def _tree_batches(anatomy: Anatomy, prompts: Rows) -> list[list[int]]:
    """Neighbours in dictionary order, as many as fit the token budget once they are packed."""
    order = sorted(range(len(prompts)), key=lambda row: list(prompts[row]))
    added, size = new_tokens([prompts[row] for row in order]), tree_size(anatomy, prompts)
    repeated = (sum(map(len, prompts)) - sum(added)) / len(prompts)  # What each tree has to compute again.
    runs = even_runs([1, *added[1:]], math.ceil(token_budget(anatomy) * size / (size + repeated)))
    most = current_options().batch_size or len(prompts)
    return [[order[place] for place in run[start : start + most]] for run in runs for start in range(0, len(run), most)]
