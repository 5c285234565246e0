"""One forward pass that computes only what is asked of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu

from mechfourier.core.edit import Edit, Point
from mechfourier.core.errors import InputError
from mechfourier.core.options import current_options
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.hooks import attached, intercepted, record_of, setting, tapped
from mechfourier.models.layout import Layout

Readers = Mapping[Point, Callable[[Tensor], None]]


class _EverythingRead(Exception):  # noqa: N818 (not an error)
    """Ends a forward pass early."""


@dataclass(frozen=True)
class Pass:
    """The inputs of a forward pass.

    Attributes:
        main: Token ids, pixels or samples.
        options: The model's other arguments, such as `attention_mask`.
        layout: Where each vector stands in its prompt.
        scored: The positions whose logits are wanted, as a boolean [batch, pos]. None wants the output as it is.
        shortcuts: The pass may stop early, and unembed only the scored positions.
    """

    main: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    scored: Tensor | None = None
    shortcuts: bool = False


def forward(anatomy: Anatomy, inputs: Pass, *, edits: Sequence[Edit] = (), readers: Readers | None = None) -> Tensor:
    """The output at the scored positions, one row each. Readers see their points after the edits."""
    narrow = inputs.shortcuts and inputs.scored is not None and anatomy.head in ("causal", "masked")

    def keep_scored(args: Any, kwargs: Any) -> Any:
        return (pick(args[0], inputs.scored)[None], *args[1:]), kwargs

    with ExitStack() as stack:
        if narrow:
            stack.enter_context(intercepted(anatomy, anatomy.unembedding, keep_scored))
        output = _run(anatomy, inputs, edits, readers or {}, stop=False)
    return output[0] if narrow else pick(output, inputs.scored)


def read(anatomy: Anatomy, inputs: Pass, readers: Readers, *, edits: Sequence[Edit] = ()) -> None:
    """Run as far as the last point that is read."""
    with suppress(_EverythingRead):
        _run(anatomy, inputs, edits, readers, stop=inputs.shortcuts)


def pick(x: Tensor, chosen: Tensor | None) -> Tensor:
    return x if chosen is None else x[chosen.to(x.device)]


def _run(anatomy: Anatomy, inputs: Pass, edits: Sequence[Edit], readers: Readers, *, stop: bool) -> Tensor:
    unread = set(readers)

    def reader(point: Point) -> Callable[[Tensor], None]:
        def see(x: Tensor) -> None:
            readers[point](x)
            unread.discard(point)
            if stop and not unread:
                raise _EverythingRead

        return see

    options = {name: _to(value, anatomy) for name, value in inputs.options.items()}
    if anatomy.head == "causal" and anatomy.plain is not None:
        options.setdefault("use_cache", False)
    with ExitStack() as stack:
        stack.enter_context(setting(record_of(anatomy.model), layout=inputs.layout))
        stack.enter_context(attached(anatomy, edits))
        for point in readers:
            stack.enter_context(tapped(anatomy, anatomy.tap(point), reader(point)))
        # In half precision the two forms round too differently to call them the same.
        if inputs.shortcuts and current_options().fast and anatomy.dtype.itemsize >= 4:
            for module, name in anatomy.unfused_gelus:
                stack.enter_context(_replaced(module, name, partial(gelu, approximate="tanh")))
        output = anatomy.model(_to(inputs.main, anatomy), **options)
    if unread:
        site, layer = min(unread, key=str)
        raise InputError(f"The {site!r} hook of layer {layer} never ran on {anatomy.name}, so it cannot be read.")
    return output


def _to(value: Any, anatomy: Anatomy) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(anatomy.device, anatomy.dtype if value.is_floating_point() else None)


def can_replay(anatomy: Anatomy) -> bool:
    """Whether each block is known to hand the later ones nothing but its output."""
    return anatomy.family is not None or anatomy.plain is None


class Replay:
    """Remembers each block's output on one batch, so that later passes start where their edits do."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._outputs: dict[int, Any] = {}

    @contextmanager
    def running(self, edits: Sequence[Edit], *, reads: bool) -> Iterator[None]:
        """Record a pass with no edits; skip the blocks that a pass with edits has in common with that one."""
        anatomy = self._anatomy
        with ExitStack() as stack:
            if not edits:
                for layer, block in enumerate(anatomy.blocks):
                    stack.enter_context(tapped(anatomy, block, partial(self._outputs.__setitem__, layer)))
            elif len(self._outputs) == anatomy.n_layers and not reads:
                for layer, output in self._reusable(edits).items():
                    # Replacing _call_impl skips the block's hooks too, which have already acted on this output.
                    stack.enter_context(_replaced(anatomy.blocks[layer], "_call_impl", lambda *_, x=output, **__: x))
            yield

    def _reusable(self, edits: Sequence[Edit]) -> dict[int, Any]:
        anatomy = self._anatomy
        first = min(anatomy.depth(point) for edit in edits for point in edit.points)
        reusable = {layer: self._outputs[layer] for layer in range(first)}
        # An edit of a post-norm block's last norm is an edit of its output, so that block need not run either.
        here = [(edit, point) for edit in edits for point in edit.points if anatomy.depth(point) == first]
        at_output = all(point.site == "ln2" and edit.positions == "all" for edit, point in here)
        if anatomy.post_norm and at_output and not record_of(anatomy.model).edits:
            x = self._outputs[first]
            if isinstance(x, Tensor):
                for edit, point in here:
                    x = edit.function(x, point).to(x.dtype)
                reusable[first] = x
        return reusable


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    # Written to the instance's own dictionary, since a Bridge passes attributes on to the module inside it.
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    try:
        own[name] = value
        yield
    finally:
        own.pop(name, None)
        own.update(before)
