"""Pairs for arithmetic, read digit by digit."""

import pytest

import mechfourier as mf


def differing(first, second):
    """The places, from the right, at which two numbers of as many digits differ."""
    return [
        place for place, pair in enumerate(zip(str(first)[::-1], str(second)[::-1], strict=True)) if len(set(pair)) > 1
    ]


@pytest.mark.parametrize("make", [mf.addition, mf.subtraction])
@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ("a units", [[0], [], [0]]),
        ("b units", [[], [0], [0]]),
        ("a tens", [[1], [], [1]]),
        ("b tens", [[], [1], [1]]),
        ("carry", [[0], [0], [1]]),
    ],
)
def test_a_source_differs_in_what_was_asked_and_in_nothing_else(make, change, wanted):
    task = make(operands=range(130)).few_shot(2)
    problems, sources = task.pairs(change)
    assert len(problems) == len(sources) > 100
    assert set(problems.prompts) <= set(task.test.prompts)
    assert sources.examples == task.test.examples
    for row, (ours, theirs) in enumerate(zip(problems.operands, sources.operands, strict=True)):
        assert sources.answers[row] == theirs[0] + theirs[1] * (1 if make is mf.addition else -1)
        assert list(map(differing, [*ours, problems.answers[row]], [*theirs, sources.answers[row]])) == wanted
        template = next(own for own in task.templates if own.format(a=ours[0], b=ours[1]) == problems.prompts[row])
        assert sources.prompts[row] == template.format(a=theirs[0], b=theirs[1])


@pytest.mark.parametrize(("change", "place"), [("units", 0), ("tens", 1)])
def test_a_place_may_change_in_either_operand_or_in_both(change, place):
    problems, sources = mf.addition(operands=range(10, 100)).pairs(change)
    assert {tuple(differing(*own)) for own in zip(problems.answers, sources.answers, strict=True)} == {(place,)}
    pairs = zip(problems.operands, sources.operands, strict=True)
    changed = {tuple(tuple(own) for own in map(differing, *pair)) for pair in pairs}
    assert changed == {((place,), ()), ((), (place,)), ((place,), (place,))}


def test_pairs_that_cannot_be_made_are_explained():
    with pytest.raises(mf.InputError, match="no change of 'a tens'"):
        mf.addition(operands=range(10)).pairs("a tens")
    with pytest.raises(mf.InputError, match="have none"):
        mf.data.split_problems(mf.Problems([f"{n} =" for n in range(20)], range(20))).pairs("carry")
