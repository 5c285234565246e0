"""The rows about models that we train. Each function names the runs that it reads, and yields a label and cells."""

from .cells import accuracy, agreement, estimate, is_found, peak_periods, periods, share, tested
from .fourier_rows import PAPER_PERIODS
from .outlier_rows import PAPER_LAYERS

SCORES = ["score", "change", "change_low", "change_high"]
GLUE_TASKS = ("SST-2", "CoLA", "MRPC")


def _in_points(run, task: str | None = None):
    """A task's first split and metric, by what is removed from all layers. By default, the first task's."""
    table = run["removal"].table
    table = table[table["layer"].isna() & (table["task"] == (task or table["task"].iloc[0]))]
    table = table.drop_duplicates("removed").set_index("removed")
    return table.assign(**(100 * table[SCORES]))


def _change(row) -> str:
    return f"{estimate(row, 'change', 'z.1f')}: {row['verdict']}"


def _is_needed(row) -> tuple[bool, bool]:
    return row["change_high"] < 0, is_found(row)


def _each_alone(label: str, rows):
    """The intact score, and its change without each dimension and without a random pair."""
    removals = rows.drop(["none", "together"]).to_dict("records")
    changes = [f"{row['change']:+z.1f}".replace("-", "−") + ": found" * is_found(row) for row in removals]
    return label, f"{rows.loc['none', 'score']:.1f}", *changes


def glue_tasks(glue):
    tasks = {task: _in_points(glue, task) for task in GLUE_TASKS}
    both = {task: rows.loc["together"] for task, rows in tasks.items()}
    here = "; ".join(f"{task} {_change(row)}" for task, row in both.items())
    yield "Fine-tuned models need them", here, agreement(*(part for row in both.values() for part in _is_needed(row)))
    yield from (_each_alone(task, rows) for task, rows in tasks.items())


def _in_seeds(found: int, seeds: int) -> str:
    return f"found in {found} of {seeds} seeds"


def mnli_task(mnli):
    rows = _in_points(mnli)
    both = rows.loc["together"]
    here = f"{estimate(both, 'change', '.1f')}: {_in_seeds(both['found_in'], both['seeds'])}"
    yield "So does MNLI", here, agreement(*_is_needed(both))
    yield _each_alone("MNLI", rows)


def mnli_layers(mnli):
    cells, holds = [], []
    for dim, papers_layers in PAPER_LAYERS.items():
        worst = mnli["removal"].worst_layers.query("removed == @dim")
        layers = worst.loc[is_found(worst), "layer"].astype(int)
        where = f"in layer {' or '.join(map(str, sorted(set(layers))))}: {_in_seeds(len(layers), len(worst))}"
        cells.append(f"{dim} {where}" if len(layers) else f"{dim}: not found")
        holds += [layers.isin(papers_layers).any(), len(layers) == len(worst)]
    yield "On MNLI too, each has its own layers", "; ".join(cells), agreement(*holds)


def cifar(cifar100, cifar10):
    tasks = {"CIFAR-100": _in_points(cifar100), "CIFAR-10": _in_points(cifar10)}
    fine, coarse = (rows.loc["together"] for rows in tasks.values())
    verdict = agreement(*_is_needed(fine), not is_found(coarse))
    yield "CIFAR-100 needs them, CIFAR-10 does not", f"{_change(fine)}; {_change(coarse)}", verdict
    yield from (_each_alone(task, rows) for task, rows in tasks.items())


def other_format(short_format):
    score, peaks = short_format["score"], peak_periods(short_format["lens"])
    here = f"{accuracy(score, '.1%')} right; peaks at {periods(peaks)}"
    yield "The format `a,b+` gives the same waves", here, agreement(*(period in peaks for period in PAPER_PERIODS))


def multiplying(multiplication):
    rows, peaks = multiplication["ablation"].table.set_index("removed"), peak_periods(multiplication["lens"])
    without = rows.loc["last digit, both"]
    here = (
        f"{share(rows.loc['none'], 'accuracy')} on products up to 520. Peaks: {periods(peaks)}. "
        f"Without the last digit's periods, {share(without, 'accuracy')}: {tested(without)}"
    )
    yield "Multiplication uses waves too", here, agreement(bool(peaks), is_found(without))
