"""Which config runs: a forced one, else a tuned table's, else the heuristic's."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

from mixmul import files
from mixmul.tuning import tables
from mixmul.tuning.backend import Config
from mixmul.tuning.problem import Device, Op, Problem, bucket, steps
from mixmul.tuning.tables import Exchange, Key, Row

Configs = Callable[[Any, Device], list[Config]]  # A problem's legal configs, the heuristic's choice first.

_forced: ContextVar[Mapping[str, Config] | None] = ContextVar("forced", default=None)
overrides = _forced.get
# Keyed by the exact row count, so that a repeated question is one look-up. Emptied when it grows past _REMEMBERED.
_answers: dict[tuple[str, Configs, Problem, str], Config] = {}
_REMEMBERED = 1 << 16
# Calls that `ops` repeats without asking again. They rest on the answers, so they are forgotten with them.
repeats: dict[Hashable, Any] = {}
_REPEATED = 1 << 12
_asked: set[Problem] = set()
_adopted: dict[Key, Config] = {}


class Choice(NamedTuple):
    config: Config
    table: Path | None  # None if the heuristic chose


def choose(backend: str, configs: Configs, problem: Problem, device: Device) -> Config:
    """The config for a call. A backend may ask on every call, so a repeated question is one look-up."""
    given = overrides()
    if given and problem.op in given:
        return given[problem.op]
    key = backend, configs, problem, device.name
    config = _answers.get(key)
    if config is None:
        if len(_answers) >= _REMEMBERED:
            _forget()
        _asked.add(whole := problem._replace(m=bucket(problem.m)))
        step = next((m for m in steps(whole) if m >= problem.m), whole.m)
        config = _answers[key] = _at_step(backend, configs, whole, device, step)
    return config


def reachable(backend: str, configs: Configs, problem: Problem, device: Device) -> list[Config]:
    """Every unforced choice within a bucket."""
    return list(dict.fromkeys(_at_step(backend, configs, problem, device, m) for m in steps(problem)))


@cache
def _at_step(backend: str, configs: Configs, whole: Problem, device: Device, m: int) -> Config:
    """The bucket's config, unless the heuristic changes its mind for so many rows."""
    if m < whole.m:
        legal = _ranked(configs, whole, device)  # which is what has been compiled ahead
        best = next((config for config in configs(whole._replace(m=m), device) if config in legal), legal[0])
        if best != legal[0]:
            return best
    return explain(backend, configs, whole, device).config


@cache
def _ranked(configs: Configs, problem: Problem | Exchange, device: Device) -> list[Config]:
    return configs(problem, device)


def keep(key: Hashable, repeat: object) -> None:
    if len(repeats) >= _REPEATED:
        repeats.clear()
    repeats[key] = repeat


def _forget() -> None:
    _answers.clear()
    repeats.clear()


@cache
def explain(backend: str, configs: Configs, problem: Problem | Exchange, device: Device) -> Choice:
    """The unforced choice for a problem whose `m` is a bucket, and who made it."""
    legal, key = _ranked(configs, problem, device), Key(device.name, backend, problem)
    if key in _adopted:
        return Choice(_adopted[key], None)
    row = next(_exchange_rows(key) if backend == tables.PEER else _gemm_rows(key), None)
    return Choice(row.nearest(legal), row.path) if row else Choice(legal[0], None)


def _gemm_rows(key: Key) -> Iterator[Row]:
    """The problem's own rows, then those of problems that differ only in what seldom changes the best tile."""
    ordinary = key.problem._replace(zeros=False, activation="swiglu")
    for problem in key.problem, ordinary, *(p._replace(batch_invariant=False) for p in (key.problem, ordinary)):
        yield from (row for table in reversed(stored()) if (row := table.get(key._replace(problem=problem))))


def _exchange_rows(key: Key) -> Iterator[Row]:
    """Of each table's rows for this op and number of ranks, the nearest in width and then in tokens."""

    def distance(other: Key) -> list[float]:
        return [abs(math.log(a / b)) for a, b in zip(other.problem[2:], key.problem[2:], strict=True)]

    for table in reversed(stored()):
        if alike := [other for other in table if other[:2] == key[:2] and other.problem[:2] == key.problem[:2]]:
            yield table[min(alike, key=distance)]


@cache
def stored() -> list[dict[Key, Row]]:
    return [tables.load(path) for path in tables.paths()]


def reload() -> None:
    """Forgets every choice, so that the tables are read again."""
    stored.cache_clear()
    adopt({})


def adopt(configs: Mapping[Key, Config]) -> None:
    """For the tuner: until the next call, these configs lie over every table."""
    _adopted.clear()
    _adopted.update(configs)
    explain.cache_clear()
    _at_step.cache_clear()
    _forget()


def recent() -> dict[str, Config]:
    """The config that each op last got, among the calls since this was last asked."""
    chosen: dict[str, Config] = {problem.op: config for (_, _, problem, _), config in _answers.items()}
    _forget()
    return chosen


@contextmanager
def forced(**configs: Config) -> Iterator[None]:
    """Within the block, this thread's ops of these kinds use these configs: `forced(gate_up=a, down=b)`."""
    for op in configs.keys() - get_args(Op):
        raise TypeError(f"forced() got the op {op!r}, and needs one of {', '.join(get_args(Op))}")
    token = _forced.set({**(_forced.get() or {}), **configs})
    try:
        yield
    finally:
        _forced.reset(token)


def save_shapes(path: str | os.PathLike[str]) -> None:
    """Writes every problem that this process has run on a GPU so far, for `mixmul tune --shapes`."""
    shapes = (problem._asdict() for problem in sorted(_asked, key=repr))
    files.write_list(Path(path).expanduser(), "shapes", shapes, version=tables.VERSION)


def load_shapes(path: Path) -> list[Problem]:
    problems = [tables.problem_from(*entry) for entry in tables.entries(path, "shapes")]
    return list(dict.fromkeys(problem._replace(m=bucket(problem.m)) for problem in problems))
