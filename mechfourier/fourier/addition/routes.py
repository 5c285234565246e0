"""`trace_addition`: trace the units, the tens and the carry, name their neurons, and measure the edges between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch

from mechfourier.circuits.edges import Edges, trace_edges
from mechfourier.circuits.trace import trace
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.stats import rate_columns
from mechfourier.core.verdicts import ROUNDS, Contest, judged
from mechfourier.data import Task
from mechfourier.fourier.accounts.experiment import neuron_accounts
from mechfourier.fourier.addition.nodes import ROUTES, head_nodes, neuron_nodes
from mechfourier.fourier.addition.result import AdditionCircuit
from mechfourier.study import COMPETENT, INTACT, Numbers, Study

_SCORED = 256
_READ = {True: 400, False: 1024}  # By digit, a table has at most 100 entries, and prompts are long.


def trace_addition(
    model: Any, task: Task, *, pairs: int = 48, controls: int = 59, numbers: Numbers = None, seed: int = 0
) -> AdditionCircuit:
    """Find the heads and the neurons that add the units, add the tens and make the carry, and draw them as one diagram.

    They are traced on the task's validation problems, and named on its training problems. Every edge is a patch of its
    test problems. A model that gets under half of those right is not traced.

    Args:
        model: A TransformerLens decoder.
        task: Sums, such as `mf.addition()` or the `task()` of `mf.fourier.find_prompt`.
        pairs: How many pairs each route is traced on. An edge is measured on half as many others.
        controls: How many sets of random neurons each route is set against. One finding among the three needs 59.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the pairs and the controls.
    """
    check_count("pairs", pairs, 8)
    check_count("controls", controls, 1, ROUNDS[-1])
    if not isinstance(task, Task) or task.test.answers != list(map(sum, task.test.operands or ())):
        raise InputError("This needs a task of sums that know their operands. Trace any other with mf.trace.")
    study, notes = Study(model, task.test[:_SCORED], numbers, seed=seed), list[str]()
    errors, by_digit = _by_carry(study), study.numbers.by_digit
    choosing = replace(task, validation=task.test, test=task.validation)

    heads, neurons, tests = {}, {}, {}
    for route in ROUTES if errors["accuracy"][0] >= COMPETENT else ():
        with _noting(notes, f"The route of the {route} was not traced."), study.reusing():
            for change in (route, *ROUTES[route].starts.values()):
                ours, theirs = task.pairs(change, seed=seed)
                tests[change] = ours[: pairs // 2], theirs[: pairs // 2]
            problems, sources = (own[:pairs] for own in choosing.pairs(route, seed=seed))
            traced = partial(trace, model, problems, sources, hold_out=False, numbers=numbers, seed=seed)
            found = traced(over="heads"), traced(over="neurons", exact=0)
            if any(own.circuit.empty for own in found):
                raise InputError("It has too few pairs, or no head or no neuron that helps.")
            heads[route], neurons[route] = found

    # One reading names all the neurons that act at one token.
    token_of, accounts = {route: ROUTES[route].digit if by_digit else "answer" for route in neurons}, {}
    for token in dict.fromkeys(token_of.values()):
        there = [neurons[route] for route in neurons if token_of[route] == token]
        union = pd.concat([own.circuit for own in there]).sort_index(kind="stable").drop_duplicates()
        options: dict[str, Any] = {"sample": _READ[by_digit], "numbers": numbers, "seed": seed}
        with _noting(notes, f"The neurons of the {token} are not named."):
            accounts[token] = neuron_accounts(model, task, replace(there[0], circuit=union), **options)

    nodes, edges, wholes = {}, {}, {}
    measured = partial(trace_edges, model, controls=controls, numbers=numbers, seed=seed)
    for route, token in token_of.items():
        nodes[route] = pd.concat([head_nodes(heads[route]), neuron_nodes(neurons[route], accounts.get(token))])
        with study.reusing():
            fetched = [
                measured(*tests[change], nodes=head_nodes(heads[route])).table.assign(start=start)
                for start, change in ROUTES[route].starts.items()
            ]
            wholes[route] = measured(*tests[route], nodes=nodes[route])
        onward = wholes[route].table.query("step > 0").replace({"end": {"answer": ROUTES[route].digit}})
        edges[route] = pd.concat([*fetched, onward])
    verdicts = judged({route: _contest(own) for route, own in wholes.items()})
    tested = {route: own.test.to_dict("records")[0] | verdicts[route] for route, own in wholes.items()}
    sizes = {route: {"heads": len(heads[route].circuit), "neurons": len(neurons[route].circuit)} for route in heads}
    return AdditionCircuit(
        table=_by_route(edges),
        nodes=_by_route(nodes),
        routes=pd.DataFrame({"route": own} | sizes[own] | tested[own] for own in tested),
        errors=errors,
        accounts=accounts,
        provenance=study.provenance(pairs=pairs, controls=controls),
        notes=notes,
    )


def _contest(whole: Edges) -> Contest:
    """So that the verdicts allow for the number of routes."""
    real, *draws = whole.draws["recovery"]
    return Contest(real, bool(whole.test["recovery_low"][0] > 0), draws={"units": draws})


def _by_route(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["route"]).reset_index(0).reset_index(drop=True) if tables else pd.DataFrame()


def _by_carry(study: Study) -> pd.DataFrame:
    hits = study.weigh({}, label="Scoring").scores[INTACT].hits
    carries = torch.tensor([a % 10 + b % 10 >= 10 for a, b in study.data.operands])
    groups = {"all": hits, "with a carry": hits[carries], "without": hits[~carries]}
    return pd.DataFrame(
        {"sums": name, "problems": len(own), "wrong": int((own == 0).sum()), **rate_columns("accuracy", own)}
        for name, own in groups.items()
    )


@contextmanager
def _noting(notes: list[str], loss: str) -> Iterator[None]:
    """What one route or digit lacks costs the others nothing."""
    try:
        yield
    except InputError as error:
        notes.append(f"{loss} {error}")
