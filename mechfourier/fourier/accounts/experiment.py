"""`neuron_accounts`: read a circuit's neurons over the operands, name them, and put the two accounts to the test."""

import random
from itertools import cycle
from typing import Any

import pandas as pd
import torch

from mechfourier.circuits.result import Trace
from mechfourier.circuits.trace import trace
from mechfourier.core.edit import Point, check_below
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.verdicts import NOT_FOUND, ROUNDS
from mechfourier.data import Problems, Task
from mechfourier.fourier.accounts.fits import Values, named
from mechfourier.fourier.accounts.replacing import contest
from mechfourier.fourier.accounts.result import NeuronAccounts
from mechfourier.fourier.accounts.terms import accounts_of
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.study import Batch, Numbers, Study, Tally

_FEWEST_PAIRS = 400  # With fewer, a table of digit pairs would lose by the entries that it never saw.


def neuron_accounts(
    model: Any,
    problems: Task | Problems,
    circuit: Trace | str = "units",
    *,
    top: int | None = None,
    sample: int = 1024,
    controls: int = 19,
    numbers: Numbers = None,
    seed: int = 0,
) -> NeuronAccounts:
    """Say what each neuron of a circuit computes, and whether waves or lookup tables account for what they do together.

    Args:
        model: A TransformerLens decoder.
        problems: A task, whose training split is read, or problems that know their operands.
        circuit: A result of `mf.trace` over neurons. Or, with a task, the name of the `task.pairs` to trace.
        top: Take this many of the trace's top neurons in place of its circuit.
        sample: How many problems to read. Three quarters are fitted, an eighth choose, and an eighth test the choice.
        controls: How many fits to shuffled operands the better account is set against. A verdict needs 19.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the sample, the splits and the shuffles.
    """
    check_count("sample", sample, _FEWEST_PAIRS)
    check_count("controls", controls, 0, ROUNDS[-1])
    asked = Study(model, _drawn(problems, sample, seed), numbers, seed=seed)
    if isinstance(circuit, str) and isinstance(problems, Task):
        ours, theirs = problems.pairs(circuit, seed=seed)
        circuit = trace(model, ours[:64], theirs[:64], over="neurons", hold_out=False, numbers=numbers, seed=seed)
    neurons, digit = _neurons_of(circuit, top)
    if asked.numbers.by_digit:
        if digit is None:
            raise InputError("The trace's answers do not all differ first in one digit. Trace those of task.pairs.")
        asked = Study(model, asked.data.at_digit(digit), numbers, seed=seed)
    asked, notes = one_token_answers(asked)
    parts = _split({row: asked.data.operands[own] for row, own in enumerate(asked.rows)}, digit or 0)
    asked = asked.take(row for part in parts for row in part)
    # As token ids, "last" is the one token that predicts the answer, as it is in the trace.
    study = Study(model, Problems.from_tokens(asked.token_ids, asked.answer_ids), seed=seed)
    fitted, choosing, testing = map(study.take, torch.arange(len(study)).split(list(map(len, parts))))
    operands, values = torch.tensor(asked.data.operands)[asked.rows], _read(study, neurons)
    accounts = accounts_of(operands, len(fitted))
    tables, test_notes = contest(accounts, neurons, values, choosing, testing, controls)
    return NeuronAccounts(
        table=neurons.join(named(accounts, values, torch.Generator().manual_seed(seed))),
        **tables,
        operands=operands,
        values=values,
        provenance=asked.provenance(digit=asked.data.digit, top=top, fitted=len(fitted), controls=controls),
        notes=list(dict.fromkeys(notes + test_notes)),
    )


def _drawn(given: Any, sample: int, seed: int) -> Problems:
    problems = given.train if isinstance(given, Task) else given
    if not isinstance(problems, Problems) or not problems.operands or torch.tensor(problems.operands).abs().max() > 999:
        raise InputError("This needs a task, or problems with operands=, whose operands have three digits at most.")
    drawn = problems[random.Random(seed).sample(range(len(problems)), min(sample, len(problems)))]
    if (count := len(set(map(frozenset, drawn.operands or ())))) < _FEWEST_PAIRS:
        raise InputError(f"The sample has {count} unordered pairs of operands, and the fits need {_FEWEST_PAIRS}.")
    return drawn


def _neurons_of(circuit: Any, top: int | None) -> tuple[pd.DataFrame, int | None]:
    """Each `layer` and `neuron`, and the place of the digit that was traced."""
    facts = circuit.provenance if isinstance(circuit, Trace) else {}
    if facts.get("over") != "neurons" or facts["positions"] != ["last"]:
        raise InputError("circuit= takes an mf.trace over neurons at 'last', or with a task the name of its pairs.")
    if top is not None:
        check_count("top", top, 1, len(circuit.table))
    elif circuit.circuit.empty or NOT_FOUND in list(circuit.test.get("verdict", ())):
        raise InputError("The trace found no circuit. To read its top neurons all the same, give top=.")
    units = circuit.circuit if top is None else circuit.table.head(top)
    return pd.DataFrame({"layer": list(units["layer"]), "neuron": list(units["unit"])}), facts.get("digit")


def _split(operands: dict[int, tuple[int, int]], place: int) -> list[list[int]]:
    """The rows that fit, choose and test. Each pair of digits is dealt out evenly, and (b, a) goes with (a, b)."""
    pairs = {frozenset(pair): [own // 10**place % 10 for own in pair] for pair in operands.values()}
    parts = dict(zip(sorted(pairs, key=pairs.__getitem__), cycle([0, 1, 0, 0, 0, 2, 0, 0])))
    return [[row for row, pair in operands.items() if parts[frozenset(pair)] == part] for part in range(3)]


def _read(study: Study, neurons: pd.DataFrame) -> Values:
    for layer, own in neurons.groupby("layer"):
        check_below("neurons", own["neuron"], study.parts.units(Point("neuron", layer)))

    def values(batch: Batch) -> Tally:
        columns = [batch["neuron", layer][:, neuron].cpu() for layer, neuron in neurons.itertuples(index=False)]
        return Tally(rows={"values": torch.stack(columns, dim=1)})

    return study.total(values, sites="neuron", layers=sorted(set(neurons["layer"]))).rows["values"].float()
