"""Rewrites the figures in this repository's pages from the committed results: `python -m mixmul.bench.docs`.

What lies between `<!-- RUN:NAME -->` and `<!-- /RUN -->` is replaced from docs/RUN.json. NAME is a suite, or `origin`,
`summary` or `losses`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mixmul import files
from mixmul.bench import results
from mixmul.bench.results import HEADLINES, OURS, Results, Row
from mixmul.formats import PAIRS
from mixmul.harness.cases import Case

RUNS = "results", "results-h100", "results-triton"  # The picture shows the first.
PICTURE, PAGES = "docs/speed.png", ("README.md", "docs/speed.md", "docs/cards.md")
_SUMMARY: dict[str, Callable[[Case], bool]] = {
    "MoE layer, 1 token": lambda c: c.suite == "moe" and c.tokens == 1,
    "MoE layer, 16 and 128 tokens": lambda c: c.suite == "moe" and c.tokens in (16, 128),
    "MoE layer, 4096 tokens": lambda c: c.suite == "moe" and c.tokens == 4096,
    "MoE layer in other four-bit formats": lambda c: c.suite == "formats",
    "Dense and batched GEMMs, block FP8": lambda c: c.suite in ("gemm", "bmm"),
    "Dense GEMMs, four-bit": lambda c: c.suite == "four-bit",
    "Untuned layers, drawn at random": lambda c: c.suite == "random" and c.kind == "moe",
    "Untuned dense GEMMs, drawn at random": lambda c: c.suite == "random" and c.kind == "gemm",
}
_LONGEST = 24  # rows. Of a longer suite, a page shows the worst few.


def _table(header: Sequence[str], lines: Sequence[Sequence[str]], labels: int) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    escaped = ([re.sub(r"[|<\\]", r"\\\g<0>", cell) for cell in line] for line in (header, rule, *lines))
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def _summary(found: Results) -> str:
    lines = []
    for title, belongs in _SUMMARY.items():
        rows = [row for row in found.rows if belongs(row.case)]
        if ratios := [row.ratio for row in rows if row.ratio]:
            figures = results.mean_ratio(rows), min(ratios), max(ratios)
            lines.append([title, str(len(ratios)), *(f"{value:.2f}" for value in figures)])
    title = f"Best baseline's time over mixmul's, {found.machine.device}"
    return _table([title, "Cases", "Geometric mean", "Worst", "Best"], lines, 1)


def _losses(found: Results) -> str:
    """Only against other libraries: the remaining suites compare mixmul with itself."""
    rows = [row for row in found.rows if any(belongs(row.case) for belongs in _SUMMARY.values())]
    lost = [row for row in rows if row.ratio and row.ratio < 0.995]
    text = f"mixmul is behind the best baseline in {len(lost)} of the summary's {len(rows)} cases."
    return f"{text} The worst:\n\n{_grid(found, _worst(lost))}" if lost else text


def _worst(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.ratio or 0)[:6]


def _grid(found: Results, rows: Sequence[Row]) -> str:
    caption, header, lines = results.grid(found, rows)
    return f"{caption}\n\n{_table(header, lines, header.index('Tokens'))}".lstrip()


def _suite(found: Results, name: str) -> str:
    if not (rows := found.suites().get(name)):
        return "Not measured in this run."
    long = len(rows) > _LONGEST
    text = f"The worst of {len(rows)} cases:\n\n{_grid(found, _worst(rows))}" if long else _grid(found, rows)
    if mean := results.mean_ratio(rows):
        text += f"\n\nThe geometric mean of {'all the' if long else 'the'} ratios is {mean:.2f}."
    if missing := sum(OURS not in row.us for row in rows):
        text += f" mixmul has no time in {missing} of the rows."
    return text


def _pairs(found: Results) -> str:
    """A line for each pair that `"auto"` chooses: bfloat16's time over its own."""
    lines: dict[str, dict[str, str]] = {}
    for row in found.rows:
        if (case := row.case).suite == "pairs" and case.input_format == PAIRS[str(case.weight_format)][0]:
            column = f"{'Layer' if case.kind == 'moe' else 'GEMM'}, {case.tokens}"
            lines.setdefault(str(case.weight_format), {})[column] = f"{row.ratio or math.nan:.2f}"
    header = list(dict.fromkeys(column for line in lines.values() for column in line))
    return _table(["Weights", *header], [[name, *(line.get(c, "") for c in header)] for name, line in lines.items()], 1)


def _section(found: Results, name: str) -> str:
    special = {"origin": Results.origin, "summary": _summary, "losses": _losses, "pairs": _pairs}
    return special[name](found) if name in special else _suite(found, name)


def filled(page: str, found: Results, run: str = RUNS[0]) -> str:
    marked = re.compile(rf"(<!-- {run}:([\w-]+) -->\n).*?(<!-- /{run} -->)", re.DOTALL)
    return marked.sub(lambda marks: f"{marks[1]}{_section(found, marks[2])}\n{marks[3]}", page)


def current(root: Path, page: str) -> str:
    """A page's text, with the figures of every run."""
    text = (root / page).read_text(encoding="utf-8")
    for run in RUNS:
        text = filled(text, results.load(root / "docs" / f"{run}.json"), run)
    return text


def rewrite(root: Path) -> None:
    from mixmul.bench import plot

    for page in PAGES:
        with files.replacing(root / page) as partial:
            partial.write_text(current(root, page), encoding="utf-8")
    plot.draw(results.load(root / "docs" / f"{RUNS[0]}.json"), root / PICTURE, list(HEADLINES))


if __name__ == "__main__":
    rewrite(Path())
