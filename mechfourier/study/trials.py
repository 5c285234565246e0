"""A condition as it is tested: bound to a model, with its controls, its measure and its direction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from mechfourier.core.edit import Change, Condition, Edit, Rewiring
from mechfourier.core.errors import InputError, check_choice
from mechfourier.data.spelling import Spelling
from mechfourier.engine.scoring import INTACT
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.interventions.patching import check_hook, steps_in
from mechfourier.models.backends import Backend
from mechfourier.models.hooks import attached
from mechfourier.models.record import claimed

DIRECTIONS = ("rise", "fall", "either")
MakeControls = Callable[[Draws], Mapping[str, Sequence[Any]]]


@dataclass(frozen=True)
class Trial:
    """A condition of a sweep that has controls, a measure or a direction of its own.

    Args:
        condition: An intervention, or a list of them that apply together.
        controls: A function of a `Draws` that gives, for each kind of control, a list of `draws.count` conditions. As
            draws are added, the earlier ones must stay the same. True uses the interventions' own controls, and False
            leaves the condition untested.
        measure: What it is judged by, in place of the sweep's.
        direction: Which way that should move, in place of the sweep's: "rise", "fall" or "either".
    """

    condition: Any
    controls: MakeControls | bool = True
    measure: str | None = None
    direction: str | None = None

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, (*DIRECTIONS, None))


def as_trial(condition: Any) -> Trial:
    return condition if isinstance(condition, Trial) else Trial(condition)


def trials_of(model: Any, conditions: Any, measure: str | None, direction: str | None) -> dict[Any, Trial]:
    """A user's conditions, checked. Each gets the measure and the direction unless it has its own."""
    if not isinstance(conditions, Mapping):
        raise InputError("conditions= must map names to interventions, such as {'no parity': mf.remove_periods(2)}.")
    if INTACT in conditions:
        raise InputError(f"The condition {INTACT!r} is always the first row. Leave it out, or rename yours.")
    trials = {name: as_trial(own) for name, own in conditions.items()}
    for step in (step for trial in trials.values() for step in steps_in(trial.condition) if not is_change(step)):
        check_hook(model, step, "sweep")
    return {
        name: replace(trial, measure=trial.measure or measure, direction=trial.direction or direction)
        for name, trial in trials.items()
    }


@runtime_checkable
class Steers(Protocol):
    """An intervention that predicts where the answers will go, and is judged by how many do."""

    def follows(self, predicted: Tensor, answers: Tensor, numbers: Spelling) -> Tensor: ...


class Binder:
    """Binds conditions to one model. The same objects give the same changes, so that a shared draw runs once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._bound: dict[tuple[int, ...], tuple[list[Any], list[Change]]] = {}

    def bind(self, condition: Any) -> list[Change]:
        steps = steps_in(condition)
        if (key := identity(steps)) not in self._bound:
            self._bound[key] = steps, self._in_turn(steps)  # Holding the steps keeps their ids taken.
        return self._bound[key][1]

    def controls(self, trial: Trial, draws: Draws) -> dict[str, list[Condition]]:
        """The draws of each of a trial's controls."""
        if not callable(trial.controls):
            key = "own controls", identity(self.bind(trial.condition))
            return draws.once(key, lambda: [self.own_controls(trial.condition, draws)])[0]
        return {kind: [self.bind(draw) for draw in own] for kind, own in trial.controls(draws).items()}

    def own_controls(self, condition: Any, draws: Draws) -> dict[str, list[Condition]]:
        """In each draw every step is replaced: by its own control of that kind, or else by its last kind."""
        steps, changes = steps_in(condition), self.bind(condition)
        # Two removals of different directions need different random ones, or the control would remove half as many.
        actions = [step.describe() if isinstance(step, Intervention) else step for step in steps]
        made = [
            self._controls_of(step, change, draws.apart(actions.index(action)))
            for step, change, action in zip(steps, changes, actions, strict=True)
        ]
        controls: dict[str, list[Condition]] = {}
        for kind in dict.fromkeys(kind for own in made for kind in own):
            columns = [
                own.get(kind, list(own.values())[-1]) if own else [change] * draws.count
                for own, change in zip(made, changes, strict=True)
            ]
            controls[kind] = [list(draw) for draw in zip(*columns, strict=False)]
        return controls

    def _controls_of(self, step: Any, change: Change, draws: Draws) -> Mapping[str, Sequence[Change]]:
        if isinstance(step, Intervention):
            return step.controls(self._backend, change, draws)
        return {"push": draws.pushes(change)} if isinstance(change, Edit) else {}

    def _in_turn(self, steps: list[Any]) -> list[Change]:
        """As `patched` binds them: each in the number space of those before it."""
        if not steps:
            return []
        if not is_change(steps[0]):
            raise InputError(f"This takes interventions, such as mf.low_pass(), and not {type(steps[0]).__name__}.")
        first = steps[0].bind(self._backend) if isinstance(steps[0], Intervention) else steps[0]
        if not any(isinstance(step, Intervention) for step in steps[1:]) and all(map(is_change, steps)):
            return [first, *steps[1:]]
        with claimed(self._backend), attached(self._backend, [first]):
            return [first, *self._in_turn(steps[1:])]


def is_change(step: Any) -> bool:
    """Whether a step is ours, and not an ordinary hook."""
    return isinstance(step, Intervention | Edit | Rewiring)


def identity(steps: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(id, steps))
