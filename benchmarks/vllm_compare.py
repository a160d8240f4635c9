"""Runs stock vLLM and vLLM with mixmul on one GPU, and prints how they compare.

    python benchmarks/vllm_compare.py qwen:stock,mixmul qwen:stock,mixmul,invariant,float32:2 --warm qwen

Jobs start side by side, so all must fit on the card together, and are then timed one at a time. Read speed with all of
a model's layers, since with few the host sets the pace. Variants that are named beside float32 are compared with it,
and not timed: give them two layers, since many random ones are chaotic.
Other options go to each `vllm_job.py`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from vllm_job import ROUNDS, gap

BEGAN = time.monotonic()
TURN = 12  # seconds, to time one job


def say(text):
    print(f"[{time.monotonic() - BEGAN:3.0f} s] {text}\n", end="", flush=True)


class Job:
    def __init__(self, model, variant, layers, timed):
        self.model, self.variant, self.layers, self.timed, self.found = model, variant, layers, timed, {}
        self.cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def __str__(self):
        return ":".join(filter(None, [self.model, self.variant, self.layers]))


class Run:
    """One process of a job's."""

    def __init__(self, job, out, *options):
        self.job, self.ended = job, False
        self.idle = threading.Event()  # It waits for its turn, or has ended.
        self.log = out / f"{job}{'-warm' * ('--warm' in options)}.log".replace(":", "-")
        command = [sys.executable, Path(__file__).with_name("vllm_job.py"), job.model, job.variant, *options]
        command += [f"--layers={job.layers}"] * bool(job.layers) + ["--agreement"] * (not job.timed)
        env = os.environ | {"VLLM_CACHE_ROOT": job.cache.name, "PYTHONFAULTHANDLER": "1", "OMP_NUM_THREADS": "2"}
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, env=env, text=True, process_group=0, **pipes)
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self):
        for found in map(json.loads, self.process.stdout):
            if found.pop("waiting", False):
                self.idle.set()
            self.job.found |= found
            if short := {key: found[key] for key in found.keys() - {"logprobs", "profiles", "methods"}}:
                say(f"{self.job} {short}")
        if self.process.wait() not in (0, -signal.SIGKILL):
            say(f"{self.job} failed:\n{self.log.read_text(errors='replace')[-900:]}")
        self.ended = True
        self.idle.set()

    def release(self):
        with suppress(OSError):
            print(file=self.process.stdin, flush=True)

    def take_turn(self, seconds):
        self.idle.clear()
        if not self.ended:
            self.release()
            if not self.idle.wait(max(seconds, 0)):
                self.stop()  # It would disturb the next.

    def finish(self, seconds):
        self.reader.join(max(seconds, 0))
        self.stop()

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def race(jobs, args, options, runs):
    def left():
        return args.deadline - (time.monotonic() - BEGAN)

    timed = [job for job in jobs if job.timed]
    again = ["--warm"] + ["--alone"] * (not args.together)
    cold = [Run(job, args.out, *options) for job in jobs]
    warm = [Run(job, args.out, *again, *options) for job in timed if job.model in args.warm]
    runs += cold + warm
    for run in runs:  # The first model is waited for longest: the others make way for the turns that follow.
        first = run.job.model == jobs[0].model
        if not run.idle.wait(max(left() - TURN * (3 if first else len(timed)), 0)):
            say(f"{run.job} is out of time")
            run.stop()
    say("timing")
    time.sleep(1)  # for whatever else runs on the card to stop
    for run in cold * ROUNDS:
        run.take_turn(left())
    for run in runs:
        if run in warm and "speeds" not in run.job.found:
            run.stop()  # It would start cold.
        for each in warm if run in warm and args.together else [run]:
            each.release()
        run.finish(left())
        (args.out / "results.json").write_text(json.dumps({str(job): job.found for job in jobs}))


def summary(jobs):
    for job in jobs:
        found, same = job.found, {o.variant: o.found for o in jobs if (o.model, o.layers) == (job.model, job.layers)}
        yield f"{job}{'' if found else ': NO RESULT'}"
        for key in "methods", "cold_s", "warm_s", "loading_gib", "memory_gib", "kv_tokens", "speeds", "drift":
            if key in found:
                yield f"    {key}: {found[key]}"
        stock = same.get("stock") or same.get("cutlass", {}) if job.variant in ("mixmul", "invariant") else {}
        if found.get("speeds") and stock.get("speeds"):
            yield "    times stock: " + ", ".join(
                f"{k} {v / stock['speeds'][k]:.2f}" for k, v in found["speeds"].items()
            )
        if found.get("kv_tokens") and stock.get("kv_tokens"):
            yield f"    KV cache: {found['kv_tokens'] / stock['kv_tokens']:.1%} of stock's"
        if job.variant != "float32" and found.get("logprobs") and (exact := same.get("float32", {}).get("logprobs")):
            yield f"    log-probabilities differ from float32's by {gap(found['logprobs'], exact)}"
        if found.get("profiles"):
            totals = (f"{step} {sum(k[2] for k in kernels):.0f}" for step, kernels in found["profiles"].items())
            yield f"    µs of kernels a step, overlaps counted twice: {', '.join(totals)}"


def profiles(jobs):
    for job in jobs:
        for step, kernels in (job.found.get("profiles") or {}).items():
            yield f"{job}, {step}: launches and µs a step"
            yield from (f"{count:8.1f} {time:9.1f}  {name[:110]}" for name, count, time in kernels[:24])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+", metavar="MODEL:VARIANT,...[:LAYERS]")
    parser.add_argument("--warm", action="append", default=[], metavar="MODEL", help="start again, alone on the card")
    parser.add_argument("--together", action="store_true", help="warm starts side by side, with a fixed KV cache")
    parser.add_argument("--out", type=Path, default=Path("vllm-results"), help="for the logs and results.json")
    parser.add_argument("--deadline", type=int, default=900, help="seconds, by which it reports what it has")
    parser.add_argument("--profiles", action="store_true", help="print each step's kernels")
    args, options = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    specs = ((*spec.split(":"), "")[:3] for spec in args.jobs)
    jobs = [Job(model, each, n, "float32" not in names) for model, names, n in specs for each in names.split(",")]
    runs = []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        race(jobs, args, options, runs)
    finally:
        for run in runs:
            run.stop()
        print("\n".join([*(profiles(jobs) if args.profiles else ()), *summary(jobs)]), flush=True)
    return not all(job.found for job in jobs)


if __name__ == "__main__":
    sys.exit(main())
