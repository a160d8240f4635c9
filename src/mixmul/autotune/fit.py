"""`mixmul tune --fit`: fits the rates of Hopper's heuristic to the times in dumps, so that it picks the fastest."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence

from mixmul.autotune import aot, dumps
from mixmul.autotune.measure import whole_call
from mixmul.harness import console
from mixmul.hopper.configs import configs
from mixmul.hopper.heuristics import RATES, Rates, nanoseconds
from mixmul.hopper.traits import traits_of
from mixmul.tuning.backend import Config
from mixmul.tuning.problem import HANDICAP, Device, Problem

FOLDS = 4
# Estimates that differ by about this share count as a toss-up, which makes the choice smooth enough to descend on.
SOFTNESS = 0.015
# What it costs to move a rate by a factor of e, in the summed regrets. Rates that the data says little of stay put.
PRIOR = 0.03
# What it costs to misjudge how far a config is from the others, as a share of the fastest's time. Regret alone fixes
# only their order, and the rates would drift. Errors past NOISE count linearly: a card throttles.
ACCURACY, NOISE = 0.1, 0.03
ROUNDS = 12


class Sample(NamedTuple):
    """A problem's timed configs, and how much slower each was than the fastest."""

    problem: Problem
    device: Device
    # Each with its handicap: the heuristic and the tuner prefer batch-invariant ones, and the fit must not undo that.
    configs: dict[Config, float]
    regrets: list[float]
    fastest: float  # nanoseconds. A layer's are those of both its GEMMs.

    @property
    def shape(self) -> str:
        """Samples that agree in this are too alike to test on one what was fitted to the other."""
        return repr(whole_call(self.problem)._replace(m=0))

    def estimates(self, rates: Rates) -> np.ndarray:
        """In the fastest config's time. The heuristic's arithmetic also takes an array for each rate."""
        traits = traits_of(self.problem)
        times = (nanoseconds(self.problem, traits, c, self.device, rates) * odds for c, odds in self.configs.items())
        return np.array(list(times)) / self.fastest

    def regret(self, rates: Rates) -> float:
        return self.regrets[self.estimates(rates).argmin()]


def read(paths: Sequence[Path]) -> list[Sample]:
    """Hopper's problems, with those of their timed configs that are legal today."""
    samples = []
    for key, record in {key: record for path in paths for key, record in dumps.load(path).items()}.items():
        if key.backend == "hopper":
            device = replace(aot.card_for("sm_90"), name=key.device)
            legal, invariant = (configs(p, device) for p in (key.problem, key.problem._replace(batch_invariant=True)))
            timed = [(each.config, each.us) for each in record.candidates if each.us]
            # A field that is newer than the dump had its default.
            us = {c: time for c in legal for fields, time in timed if c._field_defaults | fields == c._asdict()}
            handicaps = {config: 1 if config in invariant else HANDICAP for config in us}
            if len(times := [us[config] * handicaps[config] for config in us]) > 1:
                regrets = [time / min(times) - 1 for time in times]
                samples.append(Sample(key.problem, device, handicaps, regrets, 1e3 * min(times)))
    return samples


def fit(samples: Sequence[Sample], start: Rates) -> Rates:
    """Minimises the expected regret of a soft choice, over the rates' logarithms.

    The heuristic is plain Python, so each round takes its slopes by differences, and descends on that linear model.
    """

    def table(rows: Iterable[ArrayLike], padding: float) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], True, padding)

    regrets, logs = table((sample.regrets for sample in samples), math.inf), torch.zeros(len(start))
    timed, weights = regrets.isfinite(), (-regrets / 0.3).softmax(1)  # Configs near the fastest matter most.
    regrets = regrets.clamp(max=1)  # One that is many times slower should not outweigh all the others.
    for _ in range(ROUNDS):
        # The present rates, and then those with each one nudged.
        nudged = np.array(start)[:, None] * np.exp(logs.numpy()[:, None] + 1e-3 * np.eye(len(start), len(start) + 1, 1))
        estimates = table((np.log(sample.estimates(Rates(*nudged))) for sample in samples), 0)
        here, slopes = estimates[..., 0], (estimates[..., 1:] - estimates[..., :1]) / 1e-3
        step = torch.zeros_like(logs, requires_grad=True)
        optimizer = torch.optim.Adam([step], lr=0.005)  # So few small steps stay where the linear model holds.
        for _ in range(40):
            guesses = (here + slopes @ step).exp()
            regret = ((-guesses / SOFTNESS).where(timed, -math.inf).softmax(1) * regrets).sum()
            misses = guesses - regrets
            misses = smooth_l1_loss(
                misses, (weights * misses).sum(1, True).expand_as(misses), reduction="none", beta=NOISE
            )
            optimizer.zero_grad()
            (regret + ACCURACY * (weights * misses).sum() + PRIOR * (logs + step).square().sum()).backward()
            optimizer.step()
        logs = logs + step.detach()
    return Rates(*(float(f"{rate:.3g}") for rate in np.array(start) * logs.exp().numpy()))


def held_out(samples: Sequence[Sample], start: Rates) -> list[float]:
    """Each sample's regret under rates that were fitted without its shape."""
    folds = {shape: place % FOLDS for place, shape in enumerate(sorted({sample.shape for sample in samples}))}
    fitted = [fit([sample for sample in samples if folds[sample.shape] != fold], start) for fold in range(FOLDS)]
    return [sample.regret(fitted[folds[sample.shape]]) for sample in samples]


def run(paths: Sequence[Path]) -> None:
    samples = read(paths)
    shapes = len({sample.shape for sample in samples})
    if shapes < FOLDS:
        raise ValueError(f"--fit needs Hopper's times for at least {FOLDS} shapes, and the dumps have {shapes}")
    console.say(f"Fitting {len(RATES)} rates to {len(samples)} problems of {shapes} shapes.")
    fitted = fit(samples, RATES)
    scores = {
        "present": [sample.regret(RATES) for sample in samples],
        "fitted, on held-out shapes": held_out(samples, RATES),
        "fitted, on its own data": [sample.regret(fitted) for sample in samples],
    }
    for name, new, old in zip(Rates._fields, fitted, RATES, strict=True):
        console.say(f"    {name}: float = {new:g}" + f"  # was {old:g}" * (new != old))
    lines = [
        [name, f"{statistics.mean(some):.2%}", f"{max(some):.1%}", str(sum(regret > 0.05 for regret in some))]
        for name, some in scores.items()
    ]
    console.table(["Rates", "Mean regret", "Worst", "Problems over 5%"], lines)
    console.say("Regret is how much slower the chosen config was than the fastest.")
