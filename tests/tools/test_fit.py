import statistics
from pathlib import Path

import pytest

from mixmul import ops
from mixmul.autotune import aot, dumps, score
from mixmul.tuning.tables import Key

pytest.importorskip("cuda.bindings")
fit = pytest.importorskip("mixmul.autotune.fit")


def test_the_fit_learns_another_cards_rates(tmp_path, monkeypatch, capsys):
    """The times are the heuristic's own, for a card with slow memory and cheap splits."""
    card, records = aot.card_for("sm_90"), {}
    truth = fit.RATES._replace(dram=fit.RATES.dram / 2, split=fit.RATES.split / 4, k_block=fit.RATES.k_block * 2)
    for problem, _ in [each for seed in (0, 1) for each in score.unseen(seed, aot.layouts(card, None))]:
        configs = ops.backend_named("hopper").configs(problem, card)[:5]
        times = fit.Sample(problem, card, dict.fromkeys(configs, 1), [], 1e3).estimates(truth).tolist()
        candidates = [dumps.Candidate(0, c._asdict(), t, None) for c, t in zip(configs, times, strict=True)]
        candidates.append(dumps.Candidate(0, {"gone": 1}, 0.01, None))
        records[Key(card.name, "hopper", problem)] = dumps.Record(0, 0, 1.0, candidates)
    dumps.update(tmp_path / "dump.json.gz", records)
    samples = fit.read([tmp_path / "dump.json.gz"])
    assert {sample.regret(truth) for sample in samples} == {0}
    before, fitted = statistics.mean(sample.regret(fit.RATES) for sample in samples), fit.fit(samples, fit.RATES)
    assert statistics.mean(sample.regret(fitted) for sample in samples) < before / 3

    seen = []
    monkeypatch.setattr(fit, "fit", lambda some, start: seen.append({sample.shape for sample in some}) or truth)
    fit.run([tmp_path / "dump.json.gz"])
    assert all(sum(shape not in fold for fold in seen[1:]) == 1 for shape in seen[0])
    printed = capsys.readouterr().out
    assert f"dram: float = {truth.dram:g}  # was" in printed and "held-out" in printed


def test_the_shipped_times_are_read_though_configs_have_gained_fields():
    path = Path(__file__).parents[2] / "benchmarks" / "hopper_times.json.gz"
    assert len(fit.read([path])) == len(dumps.load(path))
