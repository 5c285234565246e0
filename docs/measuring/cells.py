"""How figures and verdicts are written in the results page's tables."""

from mechfourier.core.verdicts import FOUND


def agreement(*parts_hold: bool) -> str:
    """The verdict on a claim that has these parts."""
    return "reproduced" if all(parts_hold) else "in part" if any(parts_hold) else "not reproduced"


def estimate(row, column: str, shown: str) -> str:
    value, low, high = (format(row[column + end], shown).replace("-", "−") for end in ("", "_low", "_high"))
    return f"{value} ({low} to {high})"


def share(row, column: str) -> str:
    return f"{row[column]:.0%} ({100 * row[f'{column}_low']:.0f}–{100 * row[f'{column}_high']:.0f})"


def accuracy(score, shown: str) -> str:
    low, high = score.accuracy_interval
    return f"{score.accuracy:{shown}} ({100 * low:.1f}–{100 * high:.0f})"


def tested(row) -> str:
    """A row's verdict, with its q-value if it had draws."""
    return f"{row['verdict']} (q = {row['q_value']:.2g})" if row["q_value"] < 1 else row["verdict"]


def is_found(row) -> bool:
    return row["verdict"] == FOUND


def periods(values) -> str:
    return ", ".join(f"{period:.3g}" for period in sorted(values)) or "none"


def peak_periods(spectra) -> set[float]:
    return set(spectra.peaks().drop_duplicates("component")["period"].round(2))
