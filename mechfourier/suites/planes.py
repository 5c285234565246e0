"""The analyses of fitted planes, for one part of the answer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mechfourier import fourier
from mechfourier.core.errors import InputError
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.fourier.hidden.planes.experiment import USED

_DIGIT_PERIODS = (2, 2.5, 10 / 3, 5, 10)
_MOST_FITTED = 700


@dataclass(frozen=True)
class PlaneStudy:
    """The planes of the answer before one of its digits, or with `digit=None` before the whole of it."""

    model: Any
    train: Problems | None
    validation: Problems | None
    test: Problems
    digit: int | None
    numbers: Numbers
    seed: int
    by_name: bool

    @cached_property
    def planes(self) -> fourier.Planes:
        """A digit's periods are those that repeat with it. Those of a whole answer are found."""
        periods = None if self.digit is None else [period * 10**self.digit for period in _DIGIT_PERIODS]
        problems = max(self.train or (), self.validation or (), key=len)
        assert isinstance(problems, Problems)
        fitted = self._asked(problems[:_MOST_FITTED])
        return fourier.fit_planes(self.model, fitted, periods=periods, numbers=self.numbers, seed=self.seed)

    @cached_property
    def effects(self) -> fourier.PlaneEffects:
        if not self.by_name and not self.planes.table["readable"].any():
            raise InputError("No plane is readable, so there is none to test.")
        return fourier.plane_effects(self.model, self.planes, self._test, numbers=self.numbers, seed=self.seed)

    def periods(self) -> fourier.PeriodEffects:
        if not self.by_name and not (self.effects.table["moved"] >= USED).any():
            raise InputError("Turning all the planes moves few answers, so there is no period to test alone.")
        return fourier.period_effects(self.model, self.planes, self._test, numbers=self.numbers, seed=self.seed)

    def writers(self) -> fourier.PlaneWriters:
        """In the first layer that uses the planes, if any does."""
        assert self.validation is not None
        validation, layer = self._asked(self.validation), self.effects.used_from
        return fourier.plane_writers(
            self.model, self.planes, validation, self._test, layer=layer, numbers=self.numbers, seed=self.seed
        )

    def agreement(self) -> fourier.LensAgreement:
        return fourier.lens_agreement(self.model, self.planes, numbers=self.numbers, seed=self.seed)

    @cached_property
    def _test(self) -> Problems:
        return self._asked(self.test)

    def _asked(self, problems: Problems) -> Problems:
        return problems if self.digit is None else problems.at_digit(self.digit)
