import json
import operator
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from mixmul import QTensor, reference
from mixmul.bench import baselines, docs, results, runner, suites
from mixmul.bench.results import Results, Row
from mixmul.formats import PAIRS
from mixmul.harness import cases, machine, timer, work, worker
from mixmul.harness.models import Model

CPU = torch.device("cpu")
SMALL = Model("small", 8, 2, 256, 128)
LAYER = cases.layer("moe", SMALL, [5])[0]
HEAD = machine.Machine("A card", {"torch": "2"}, "abc", copy_tbps=4.0, tflops_8=1000.0, tflops_16=500.0)
ROOT = Path(__file__).parents[2]


def job_for(case, device):
    torch.manual_seed(0)
    return work.work_for(case, work.bank_for(case, device), device)


@pytest.mark.gpu
def test_each_timed_call_follows_an_ordinary_kernel(monkeypatch):
    device = machine.device()
    spacers, seen = torch.zeros((), device=device), torch.zeros(2, device=device)
    monkeypatch.setattr(timer, "_spacer", lambda device: lambda: spacers.add_(1))
    timer.race({"a": [lambda place=place: seen[place].copy_(spacers) for place in (0, 1)]}, device, rounds=1)
    assert (spacers - seen).tolist() == [1, 0]


def test_cublas_is_given_tokens_and_scales_in_fours(monkeypatch):
    def scaled_mm(x, w, x_scales, _, w_scales, __, output_dtype):
        assert (x_scales.stride(), w_scales.shape, w_scales.stride()) == ((1, 8), (4, 2), (1, 4))
        weight = QTensor(w.T, w_scales[:3].T, "fp8_128x128")
        return reference.gemm(QTensor(x, x_scales, "fp8_1x128"), weight).to(output_dtype)

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", scaled_mm)
    job = job_for(*cases.gemm("gemm", (256, 384), [5]), CPU)
    result = baselines.cublas_blocks(job)[0]()
    assert result.shape == (5, 256) and job.error(result) < 0.01


def test_rivals_take_turns_to_go_first():
    order = []
    rivals = {name: lambda _, name=name: order.append(name) or len(order) for name in "abc"}
    assert timer.medians(timer.interleave(rivals, 3, 1.0)) == {"a": 6, "b": 4, "c": 5}
    assert "".join(order) == "abcbcacab"


@pytest.mark.parametrize("format", PAIRS)
def test_random_weights_keep_activations_near_one(format):
    torch.manual_seed(0)
    assert 0.4 < work.random_weight((4, 256, 1024), format, CPU).dequantize().std() * 32 < 2


def test_unusual_scales_are_what_they_are_called():
    zeros, one, every = (
        work.random_weight((2, 8, 512), "mxfp4", CPU, s) for s in ("zero-blocks", "wide-row", "all-wide")
    )
    assert torch.equal(zeros.scale == 0, zeros.dequantize().unflatten(-1, (-1, 32)).abs().amax(-1) == 0)
    assert (zeros.scale == 0).any()
    assert [int((w.scale.amax(-1) - w.scale.amin(-1) > 12).sum()) for w in (one, every)] == [2, 16]


def test_routing_is_distinct_and_skewed_when_asked():
    torch.manual_seed(0)
    for skewed, low, high in (False, 1, 1.5), (True, 5, 16):
        ids, _ = work.random_routing(2000, 64, 4, CPU, skewed)
        assert (ids.sort().values.diff() > 0).all()
        assert low < ids.flatten().bincount().max() / (2000 * 4 / 64) < high


@pytest.mark.parametrize(
    "case",
    [
        LAYER,
        *cases.gemm("gemm", (256, 256), [32]),
        *cases.gemm("bmm", (2, 128, 256), [32], "fp8_128x128_e8m0"),
        *(replace(case, tokens=3) for case in suites.SUITES["quantize"][::5]),
    ],
    ids=lambda case: case.kind,
)
def test_each_kind_of_case_is_checked_and_timed_beside_its_baselines(case):
    options = runner.Options(baselines=True, without=("deepgemm", "humming"))
    row = runner.measure(case, options, {})
    assert {"mixmul", "bfloat16" if case.weight_format else "copy"} <= row.us.keys() == row.error.keys()


@pytest.mark.parametrize("pair", [("nvfp4", None), ("mxfp4", "mxfp4"), ("int8_row", "int8_row"), ("bfloat16", None)])
def test_a_pair_of_formats_is_compared_with_bfloat16(pair):
    for case in cases.layer("pairs", SMALL, [5], *pair) + cases.gemm("pairs", (256, 256), [5], *pair):
        row = runner.measure(case, runner.Options(timed=False), {})
        assert not row.failed
        assert row.error.keys() == {"mixmul", "torch-bf16" if pair[0] == "bfloat16" else "mixmul-bf16"}


def test_the_pairs_suite_has_every_legal_pair_dense_and_as_a_layer():
    found = {(case.kind, case.weight_format, case.input_format) for case in suites.SUITES["pairs"]}
    assert found == {(kind, w, x) for kind in ("gemm", "moe") for w in PAIRS for x in PAIRS[w]}
    assert len(suites.select(suites.SUITES["pairs"], ["auto moe T=1"], None, False)) == len(PAIRS)


def test_a_seed_draws_its_own_shapes_and_none_that_is_listed():
    listed = {case.shape for rows in suites.SUITES.values() for case in rows}
    draws = [suites.named(["random"], seed=seed) for seed in range(20)]
    assert suites.named(["random"], seed=3) == draws[3]
    assert len({tuple(case.shape for case in drawn) for drawn in draws}) == 20
    for drawn in draws:
        assert [case.kind for case in drawn] == ["gemm"] * 60 + ["moe"] * 20
        assert not listed & {case.shape for case in drawn}
    tokens = [case.tokens for drawn in draws for case in drawn]
    assert min(tokens) == 1 and 15000 < max(tokens) <= 16384


def test_the_invariant_suite_is_the_moe_table_with_the_option_and_without():
    assert [replace(c, suite="moe", batch_invariant=False) for c in suites.SUITES["invariant"]] == suites.SUITES["moe"]
    job = job_for(replace(LAYER, suite="invariant", batch_invariant=True), CPU)
    rivals = baselines.ours, *baselines.of_suite(job.case).values()
    assert [rival(job)[0].func.batch_invariant for rival in rivals] == [True, False]


def test_a_model_is_measured_with_its_own_activation_and_zero_points():
    model = Model("small", 8, 2, 256, 128, "int4_1x32", activation="relu2", zeros=True)
    job = job_for(cases.layer("moe", model, [5])[0], CPU)
    layer = baselines.ours(job)[0].func
    assert (layer.activation.name, layer.gate_up.shape[1], layer.down.has_zeros) == ("relu2", 128, True)
    row = runner.check_and_time(job, {"mixmul": baselines.ours}, runner.Options(timed=False), {})
    assert (list(row.error), row.operations, row.case.notes) == (["mixmul"], 4 * 5 * 2 * 256 * 128, "zeros relu2")


@pytest.mark.parametrize("shared", [0, 128])
def test_the_block_is_checked_beside_its_parts_and_the_experts_alone(shared):
    case = replace(LAYER, suite="block", kind="block", shape=(16, 2, 256, 128, shared))
    row = runner.measure(case, runner.Options(timed=False), {})
    assert (list(row.error), row.failed) == (["mixmul", "parts", "experts"], {})
    assert replace(row, us={"mixmul": 20.0, "parts": 25.0, "experts": 15.0}).ratio == 1.25


def test_a_baseline_that_refuses_or_is_wrong_is_shown_so_and_not_timed(capsys):
    def refuses(job):
        raise AssertionError("[bold]no such shape")

    def spoiling(row, value):
        return lambda job: [lambda: baselines.ours(job)[0]().index_fill_(0, torch.tensor([row]), value)]

    planted = {"picky": refuses, "lazy": spoiling(4, 0), "sloppy": spoiling(2, torch.nan)}
    row = runner.check_and_time(job_for(LAYER, CPU), {"mixmul": baselines.ours, **planted}, runner.Options(), {})
    assert (list(row.us), row.ratio) == (["mixmul"], None)
    results.show(Results(HEAD, [row]))
    printed = capsys.readouterr().out
    for line in (
        "picky refused: AssertionError: [bold]no such shape",
        "lazy wrong: a row is off by 100%",
        "sloppy wrong",
    ):
        assert line in printed


def test_a_rival_that_crashes_is_left_out_of_the_next_try():
    def process(measure, case, options, crashed):
        if "humming" not in crashed:
            raise worker.Crashed("illegal address", "humming")
        return Row(case, us={"mixmul": 1.0}, failed=crashed)

    assert runner._row(process, LAYER, runner.Options()).failed == {"humming": "crashed: illegal address"}


@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupted_run_loses_neither_its_rows_nor_the_file_that_was_there(tmp_path, monkeypatch, earlier):
    def interrupted(process, case, options):
        if case.tokens == 2:
            raise KeyboardInterrupt
        return Row(case)

    path, options = tmp_path / "x.json", runner.Options(timed=False)
    if earlier:
        results.save(example(), path)
    monkeypatch.setattr(worker, "Worker", lambda patience: nullcontext(operator.call))
    monkeypatch.setattr(runner, "_row", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runner.run(cases.gemm("gemm", (64, 64), [1, 2]), options, path)
    assert len(results.load(tmp_path / "x.json.partial" if earlier else path).rows) == 1
    assert (results.load(path) == example()) == earlier
    whole = runner.run(cases.gemm("gemm", (64, 64), [1, 3, 4]), options, path)
    assert (results.load(path), list(tmp_path.iterdir())) == (whole, [path])


def test_a_librarys_name_leaves_out_all_its_modes(monkeypatch):
    monkeypatch.setattr(baselines, "find_spec", lambda module: True)
    prefill, gpu = replace(LAYER, tokens=4096), torch.device("cuda")
    assert {"humming", "humming-grouped", "deepgemm-fused"} <= baselines.installed(prefill, gpu, []).keys()
    assert list(baselines.installed(prefill, gpu, ["humming-grouped", "deepgemm"])) == ["humming", "bfloat16"]
    assert list(baselines.installed(prefill, gpu, ["humming"])) == ["deepgemm-fused", "bfloat16"]


def test_a_file_of_the_first_release_opens_whole_and_says_how_it_was_timed():
    path = Path(__file__).parent / "data/first_results.json"
    found, stored = results.load(path), json.loads(path.read_text())["rows"]
    assert [(row.case.tokens, row.us, row.configs) for row in found.rows] == [
        (row["case"]["tokens"], row["us"], row["configs"]) for row in stored
    ]
    assert "back to back" in found.origin()
    assert "back to back" not in replace(found, machine=replace(found.machine, back_to_back=False)).origin()


def test_a_worker_is_kept_until_it_hangs_or_dies():
    with worker.Worker() as process:
        first = process(os.getpid)
        assert process(os.getpid) == first != os.getpid()
        with pytest.raises(worker.Crashed, match="status 3"):
            process(os._exit, 3)
        assert process(os.getpid) != first
        process.patience = 0.05
        with pytest.raises(worker.Crashed, match="no answer"):
            process(signal.pause)


def example():
    us = {"mixmul": 20.0, "humming": 30.0, "deepgemm": 25.0, "bfloat16": 10.0}
    fast = Row(LAYER, 1e9, 60e6, "hopper", us, dict.fromkeys(us, 0.01))
    return Results(HEAD, [fast, replace(fast, case=replace(LAYER, tokens=4096), operations=18e9)])


def test_ratio_and_floor():
    found = example()
    assert [row.ratio for row in found.rows] == [1.25, 1.25]
    assert [found.share(row) for row in found.rows] == pytest.approx([0.75, 0.9])


def test_results_come_back_from_their_file_and_compare(tmp_path, capsys):
    results.save(example(), tmp_path / "r.json")
    assert results.load(tmp_path / "r.json") == example()
    results.compare(Results(HEAD, [replace(example().rows[1], us={"mixmul": 8.0})]), example())
    assert "the 1 speed-ups is 2.50" in capsys.readouterr().out


def places(value):
    """Each object of a JSON value, with each of its keys."""
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield value, key
        for item in inner if isinstance(inner, list) else [inner]:
            yield from places(item)


def test_an_edited_result_file_is_shown_or_names_the_field(tmp_path):
    path = tmp_path / "r.json"
    results.save(Results(HEAD, [replace(example().rows[0], failed={"baseline": "refused: why"})]), path)
    stored, refusals = json.loads(path.read_text()), 0
    for holder, key in list(places(stored)):
        kept = holder[key]
        for wrong in (None, 0, "1", [], ...):
            holder.pop(key) if wrong is ... else holder.update({key: wrong})
            path.write_text(json.dumps(stored), encoding="utf-16")
            try:
                found = results.load(path)
            except ValueError as error:
                assert str(path) in str(error) and (key in str(error) or "[...]" in str(error))  # a rival's name
                refusals += 1
            else:
                results.show(found)
        holder[key] = kept
    assert refusals > 70


def test_only_marked_parts_of_a_page_are_rewritten():
    page = "Before\n<!-- results:moe -->\nold\n<!-- /results -->\nBetween\n<!-- results:bmm -->\n<!-- /results -->\n"
    new = docs.filled(page, example())
    assert "| small | 4096 | 20.0 | 10.0 | 25.0 | 30.0 | 1.25 | 900 | 3.00 | 90% |" in new
    assert ("old" in new, "Between" in new, "Not measured" in new) == (False, True, True)
    assert docs.filled(new, example()) == new


def test_a_page_shows_losses_and_the_worst_of_a_long_suite():
    rows = [Row(replace(LAYER, suite="random", tokens=t), us={"mixmul": 10.0, "humming": t}) for t in range(40, 7, -1)]
    page = "".join(f"<!-- results:{name} -->\n<!-- /results -->" for name in ("summary", "losses", "random-moe"))
    summary, losses, suite, _ = docs.filled(page, Results(HEAD, rows)).split("<!-- /results -->")
    assert "| 33 | 2.19 | 0.80 | 4.00 |" in summary
    assert "in 2 of the summary's 33" in losses and losses.count("| small |") == 2
    assert "| 0.80 |" in suite and suite.count("| small |") == 6


def test_a_page_shows_each_format_with_its_default_activations():
    rows = [
        Row(replace(LAYER, suite="pairs", weight_format="mxfp4", input_format=inputs, tokens=16), us=us)
        for inputs, us in (("fp8_1x128_e8m0", {"mixmul": 4.0, "mixmul-bf16": 10.0}), (None, {"mixmul": 5.0}))
    ]
    page = docs.filled("<!-- results:pairs -->\n<!-- /results -->", Results(HEAD, rows))
    assert page.splitlines()[1:-1] == ["| Weights | Layer, 16 |", "| --- | --: |", "| mxfp4 | 2.50 |"]


@pytest.mark.parametrize("page", docs.PAGES)
def test_the_docs_show_the_committed_results(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert docs.current(ROOT, page) == text, "run python -m mixmul.bench.docs"
