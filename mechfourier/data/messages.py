"""What a message repeats of the user's input."""

import reprlib

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 100
_SHORT.maxlist = _SHORT.maxtuple = 12
_SHORT.maxlevel = 1


def brief(value: object) -> str:
    """The value's `repr`, with long texts and long or nested collections cut short."""
    return _SHORT.repr(value)
