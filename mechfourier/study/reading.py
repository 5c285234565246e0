"""Running a dataset to read it: states, attention patterns and gradients, totalled batch by batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from mechfourier.core.edit import Condition, Edit, Point, Positions, edits_in
from mechfourier.core.errors import InputError
from mechfourier.engine.batch import Batch as Runnable
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.losses import UNLABELLED
from mechfourier.engine.predictions import Predictions, predictions_of
from mechfourier.engine.pushes import Push, following
from mechfourier.engine.sample_batch import SampleBatch
from mechfourier.engine.states import massive_among
from mechfourier.engine.tally import Tally
from mechfourier.models.backends.stretches import in_stretches, is_long
from mechfourier.models.devices import check_room
from mechfourier.models.forward import LazyLogits, NotFiniteError, forward, forward_lazily, pick, read
from mechfourier.models.gradients import differentiable
from mechfourier.models.layout import Layout
from mechfourier.models.precision import widened
from mechfourier.models.record import active_edits
from mechfourier.study.batch import Batch
from mechfourier.study.metrics import Measurer, Metric

Reduce = Callable[[Point, Tensor, Batch], Tensor]
_PATTERN_COPIES = 5  # The scores, those masked, their softmax, the rows that are read, and what reduces them.
_PARTS = ("sums", "maxima", "rows", "items")


@dataclass(frozen=True)
class Reader:
    """What `Study.total` was asked to read."""

    dataset: Dataset
    points: tuple[Point, ...]
    positions: Positions
    logits: bool | Tensor
    gradient_of: Metric | None
    reduce: Reduce | None
    skip_massive: bool
    by_query: bool = False

    def total(
        self, function: Callable[[Batch], Any], conditions: Mapping[Any, Condition], label: str
    ) -> dict[Any, Any]:
        """For each condition, the total of `function` in the form in which that returns its values."""
        self._check()
        dataset, names = self.dataset, list(conditions)
        none = torch.zeros(0, dtype=torch.long)
        blank = Batch([], none, none, none, _tokens=dataset.token_rows(), _special=self._special())
        run = self._one_by_one if self._runs_alone() else self._with_shortcuts

        def work(runnable: Runnable) -> Tally:
            examples, tally = torch.tensor([dataset.origin[row] for row in runnable.rows]), Tally()
            for batch in run(runnable, replace(blank, rows=runnable.rows, examples=examples), conditions):
                form, own = _as_tally(function(self._without_massive(batch) if self.skip_massive else batch))
                number = names.index(batch.condition)
                for part in _PARTS:
                    getattr(tally, part).update({(number, form, key): x for key, x in getattr(own, part).items()})
            return tally

        # A pattern reaches into the prefix, so that cannot be shared. A gradient does not, so the prefix's keys and
        # values are kept, as for a second condition, and the backward pass stops short of them.
        positions = "all" if self._has_patterns() or self.reduce is not None else self.positions
        planned = [*conditions.values(), *[()] * (self.gradient_of is not None and positions != "all")]
        with nullcontext() if self.gradient_of is None else torch.inference_mode(False):  # Autograd saves the inputs.
            total = dataset.total(work, label, conditions=planned, positions=positions)
        return {name: _as_returned(total, number) for number, name in enumerate(names)}

    def _check(self) -> None:
        if isinstance(self.logits, Tensor) and (self.dataset.objective != "answer" or self._runs_alone()):
            raise InputError("logits= can choose among problems only, and without a pattern, gradient_of= or reduce=.")
        if self.skip_massive and self.positions != "all":
            raise InputError("skip_massive= judges each token beside its whole text. Give positions='all'.")
        if self.gradient_of == "loss" and self.dataset.objective in (*UNLABELLED, "CTC"):
            raise InputError(f"The {self.dataset.objective} loss has no gradient to read. Give a function instead.")
        if self.gradient_of not in (None, "loss") and "intact" in Measurer(self.gradient_of).asks_for:
            raise InputError("A distance from the intact model has no gradient at it. Give 'loss', or a function.")

    def _has_patterns(self) -> bool:
        return any(point.site == "pattern" for point in self.points)

    def _runs_alone(self) -> bool:
        """Whether each condition needs a pass of its own, with readers that the engine does not have."""
        return self._has_patterns() or self.gradient_of is not None or self.reduce is not None

    def _read_points(self) -> tuple[Point, ...]:
        stream = self.dataset.backend.points(["resid"]) if self.skip_massive else ()
        return tuple(dict.fromkeys([*self.points, *stream]))

    def _special(self) -> Tensor | None:
        backend = self.dataset.backend
        if backend.modality == "image":
            return torch.tensor([0])
        if backend.modality != "text" or not backend.has_tokenizer:
            return None
        return getattr(self.dataset, "special", torch.tensor(backend.tokenizer.all_special_ids, dtype=torch.long))

    def _without_massive(self, batch: Batch) -> Batch:
        kept = batch.where(~massive_among(self.dataset.backend, batch, batch.owners))
        return replace(kept, _states={point: kept[point] for point in self.points})

    def _placed(self, batch: Batch, layout: Layout) -> Batch:
        owners = layout.owners(self.positions)
        return replace(batch, owners=owners.rows, positions=owners.indices)

    def _with_shortcuts(self, runnable: Runnable, batch: Batch, conditions: Mapping[Any, Condition]) -> Iterator[Batch]:
        points, wanted = self._read_points(), self.logits
        wanted = wanted[runnable.rows] if isinstance(wanted, Tensor) else wanted
        for name, reading in runnable.run_each(conditions, points=points, logits=wanted):
            if reading.layout is not None:
                batch = self._placed(batch, reading.layout)
            batch = replace(batch, condition=name, _states={point: reading.states[point] for point in points})
            yield batch if wanted is False else self._with_logits(batch, runnable, reading.logits, wanted)

    def _with_logits(self, batch: Batch, runnable: Runnable, logits: Tensor, wanted: bool | Tensor) -> Batch:
        if not isinstance(wanted, Tensor):
            seen = predictions_of(self.dataset, runnable, logits)
            return replace(batch, _logits=seen.logits, _targets=seen.targets)
        every = predictions_of(self.dataset, runnable, logits.new_empty(len(wanted), 0))
        return replace(batch, _logits=logits, _targets=every.targets[wanted.to(logits.device)])

    def _one_by_one(self, runnable: Runnable, batch: Batch, conditions: Mapping[Any, Condition]) -> Iterator[Batch]:
        follow = following(lambda real: runnable.moves_under(runnable.track(real), real))
        for name, given in conditions.items():
            runnable.track(given)  # Its prefixes run now, outside the graph.
            condition = follow(given)
            with nullcontext() if self.gradient_of is None else differentiable(runnable.backend):
                one_pass = self._in_stretches if self._is_stretched(runnable, condition) else self._one_pass
                found = one_pass(runnable, replace(batch, condition=name), condition)
            yield found

    def _is_stretched(self, runnable: Runnable, condition: Condition) -> bool:
        """Only patterns can be read in stretches, and no hook or edit may tell one token's place from another's."""
        reads_more = self.logits or self.gradient_of is not None or any(p.site != "pattern" for p in self.points)
        edits = [*active_edits(runnable.backend), *edits_in(condition)]
        can = self.by_query and runnable.plan.trims and not reads_more and all(edit.everywhere for edit in edits)
        can = can and not any(isinstance(edit, Push) for edit in edits)  # It adds what it kept for the whole pass.
        return can and self.reduce is not None and is_long(runnable.backend, runnable.track(condition).inputs.main)

    def _in_stretches(self, runnable: Runnable, batch: Batch, condition: Condition) -> Batch:
        backend, inputs = runnable.backend, runnable.track(condition).inputs
        layout, reduce = inputs.layout_for(inputs.main), self.reduce
        assert reduce is not None
        batch, chosen = self._placed(batch, layout), layout.select(self.positions)
        columns, states = chosen.nonzero()[:, 1], dict[Point, Tensor]()

        def keep(point: Point, x: Tensor) -> None:
            start, end = x.shape[3] - x.shape[2], x.shape[3]
            own = (start <= columns) & (columns < end)
            reduced = reduce(point, widened(pick(x.transpose(1, 2), chosen[:, start:end])), batch.where(own))
            states.setdefault(point, reduced.new_empty(len(own), *reduced.shape[1:]))[own.to(x.device)] = reduced

        after = Point("resid", max(map(backend.depth, self.points)))  # Or the pass would end at the first stretch.
        with in_stretches(backend):
            read(backend, inputs, {p: partial(keep, p) for p in self.points} | {after: lambda _: None}, edits=condition)
        return replace(batch, _states={point: states[point] for point in self.points})

    def _one_pass(self, runnable: Runnable, batch: Batch, condition: Condition) -> Batch:
        backend, inputs, points = runnable.backend, runnable.track(condition).inputs, self._read_points()
        states: dict[Point, Tensor] = {}
        probes: dict[Point, Tensor] = {}
        if backend.modality == "text" and self._has_patterns():
            length = inputs.main.shape[1]
            needed, what = _PATTERN_COPIES * backend.n_heads * length**2, f"One layer's attention on {length:,} tokens"
            check_room(backend.device, needed, what, "Give a smaller max_tokens=.")

        def vectors(point: Point, x: Tensor) -> Tensor:
            nonlocal batch
            x = x.detach().transpose(1, 2) if point.site == "pattern" else x.detach()
            batch = self._placed(batch, layout := inputs.layout_for(x))
            return widened(pick(x, layout.select(self.positions)))

        def keep(point: Point, x: Tensor) -> None:
            x = vectors(point, x)
            states[point] = x if self.reduce is None else self.reduce(point, x, batch)

        def probed(x: Tensor, point: Point) -> Tensor:
            probes[point] = torch.zeros_like(x, requires_grad=True)
            return x + probes[point]

        readers, gradients = {point: partial(keep, point) for point in points}, {}
        if self.gradient_of is not None:
            condition = [*condition, Edit(self.points, probed, "all", "a gradient's probe")]
        if not self.logits and self.gradient_of is None:
            read(backend, inputs, readers, edits=condition)
            return replace(batch, _states={point: states[point] for point in points})
        run = forward_lazily if isinstance(runnable, SampleBatch) and not self.logits else forward
        output = run(backend, inputs, edits=condition, readers=readers)
        seen = predictions_of(self.dataset, runnable, widened(output) if isinstance(output, Tensor) else output.states)
        if self.gradient_of is not None:
            totals = self._objective(seen) if isinstance(output, Tensor) else self._objective_in_parts(runnable, output)
            options: dict[str, Any] = {"materialize_grads": True, "retain_graph": totals.ndim > 0}
            taken = [torch.autograd.grad(total, list(probes.values()), **options) for total in totals.flatten()]
            for point, each in zip(probes, zip(*taken, strict=True), strict=True):
                own = [_finite(vectors(point, gradient)) for gradient in each]
                gradients[point] = torch.stack(own, dim=1) if totals.ndim else own[0]
        batch = replace(batch, _states={p: states[p] for p in points}, _gradients=gradients, _targets=seen.targets)
        # Small logits are at hand even unasked, but a function that used them would fail on a large model.
        return replace(batch, _logits=seen.logits.detach()) if self.logits else batch

    def _objective_in_parts(self, runnable: Any, output: Tensor | LazyLogits) -> Tensor:
        """The backward pass computes each part's logits again, so that only one part's are ever held."""

        def of_part(part: SampleBatch) -> Tensor:
            return self._objective(predictions_of(self.dataset, part, output[part.units]))

        return torch.stack([checkpoint(of_part, part, use_reentrant=False) for part in runnable.parts()]).sum(0)

    def _objective(self, seen: Predictions) -> Tensor:
        """The sum over the batch. Examples do not meet, so each vector gets the gradient of its own example's."""
        if self.gradient_of != "loss":
            assert self.gradient_of is not None
            if not (values := Measurer(self.gradient_of).checked(seen, most_axes=2)).requires_grad:
                raise InputError("gradient_of= gave values without a gradient. Compute them from the logits, in torch.")
            return values.sum(0)
        if self.dataset.objective == "regression":
            return (seen.logits[:, 0] - seen.targets).square().sum()
        return cross_entropy(seen.logits, seen.targets, reduction="sum")


def _finite(gradient: Tensor) -> Tensor:
    if not gradient.isfinite().all():
        raise NotFiniteError(
            "The gradient is not finite (NaN or infinity). In fp16 that is usually its narrow range: load the model "
            "with dtype='float32' or 'bfloat16'. Otherwise check the weights, and any intervention that is active."
        )
    return gradient


def _as_tally(value: Any) -> tuple[str, Tally]:
    """What a function returned, and the name of its form."""
    if isinstance(value, Tally):
        return "tally", value
    if isinstance(value, Mapping):
        form, named = "mapping", dict(value)
    elif isinstance(value, tuple):
        form, named = "tuple", dict(enumerate(value))
    else:
        form, named = "value", {0: value}
    try:
        return form, Tally({key: torch.as_tensor(own).detach() for key, own in named.items()})
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"A function that is totalled returns a tensor or a number, a dict or a tuple of those, or a Tally, and "
            f"not this {type(value).__name__}."
        ) from None


def _as_returned(total: Tally, number: int) -> Any:
    own, form = Tally(), "tally"
    for part in _PARTS:
        for (condition, returned, key), value in getattr(total, part).items():
            if condition == number:
                getattr(own, part)[key], form = value, returned
    if form == "tally":
        return own
    if form == "mapping":
        return own.sums
    return tuple(own.sums.values()) if form == "tuple" else own.sums[0]
