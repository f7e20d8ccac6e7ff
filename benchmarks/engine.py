"""Measures the engine: host time, scaling over processes, whole runs and studies, and a GPU.

  SPOT_DATA_DIR=DIR python benchmarks/engine.py CHECK... [--baseline=CHECKOUT] [--config.KEY=VALUE]

Every measurement is a new process. With --baseline, that checkout is measured too, side by side.
Host time is the CPU time of all Python threads with one BLAS thread, which no accelerator shortens.
`gpu` measures every GPU result in docs/speed.md on one GPU, and prints each as soon as it is known.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gpu_utilisation import record_utilisation, summarize_utilisation
from harness import (
    ROOT,
    SPOT,
    Measurement,
    build_parser,
    call_in_subprocess,
    create_temporary_directory,
    print_metrics,
    time_process,
    write_toy_data,
)

GPU_FIGURES = ("run", "study", "paper", "stages", "encoders")
GPU_SEED_COUNT = GPU_RATE_COUNT = 8
LEARNING_RATES = (5e-4, 4e-4, 6e-4, 3e-4, 7e-4, 2e-4, 8e-4, 1e-3)

# Runs several studies, and prints the seconds, the host seconds and the first row's scores of each.
TIMED_STUDIES = """
import contextlib, json, sys, threading, time
from spot_jax import environment
is_distributed, (name, overrides, studies) = len(sys.argv) > 2, json.loads(sys.argv[1])
environment.prepare(distributed=is_distributed)
from spot_jax.config import load_config, override
from spot_jax.runtime import cluster
from spot_jax.sweep import grid, sweep

ended_seconds, start_thread = [], threading.Thread.start

def start_timed_thread(thread):
    def run(run=thread.run):
        try:
            run()
        finally:
            ended_seconds.append(time.thread_time())
    thread.run = run
    start_thread(thread)

def read_clocks():
    # A "Dummy" entry is a native thread that once called into Python, and may have exited.
    threads = (x for x in threading.enumerate() if not x.name.startswith("Dummy"))
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threads)
    return time.perf_counter(), sum(map(time.clock_gettime, clocks)) + sum(ended_seconds)

config = load_config(name)
for setting in overrides:
    override(config, *setting.removeprefix("--config.").split("=", 1))
threading.Thread.start, times = start_timed_thread, []
with cluster.join_cluster(True) if is_distributed else contextlib.nullcontext():
    for axes, workdir in studies:
        start = read_clocks()
        rows = sweep(config, grid(axes), workdir)
        assert not any(row.errors for row in rows)
        times.append([end - begin for begin, end in zip(start, read_clocks())])
scores = [[x["arms"]["spot"][key] for key in ("zsl", "h")] for x in rows[0].results.values()]
print(json.dumps([times, scores]))
"""

# Runs a `spot` command in two workdirs. Prints each one's Unix times and compilation count.
REPEATED_COMMAND = """
import contextlib, json, sys, time
from spot_jax.cli import main

compilations = []

def count_compilation(event, *_, **__):
    if event.endswith("backend_compile_duration"):
        compilations.append(event)

for workdir in sys.argv[1:3]:
    start_time = time.time()
    with contextlib.redirect_stdout(sys.stderr):
        if status := main([*sys.argv[3:], f"--workdir={workdir}"]):
            sys.exit(status)
    print(json.dumps([start_time, time.time(), len(compilations)]), flush=True)
    import jax  # Only now, because `main` sets the environment before it imports JAX.
    jax.monitoring.register_event_duration_secs_listener(count_compilation)
"""


class Benchmark:
    """The checks, on one checkout. Each returns its metrics by name."""

    def __init__(
        self, checkout: Path, temporary_directory: Path, options, overrides: list[str]
    ) -> None:
        self.checkout, self.temporary_directory = checkout, temporary_directory
        self.options, self.overrides = options, overrides
        self.label = "this checkout" if checkout == ROOT else "baseline"
        self.config = str(checkout / "configs" / options.config.replace(":", ".py:", 1))
        self.config += "" if ":" in options.config else ".py"

    def check_run(self) -> dict[str, float]:
        """One run, with an empty compilation cache and then with a warm one."""
        cache, metrics = self.create_directory(), {}
        for state in ("cold", "warm")[: 1 + self.options.warm]:
            run = self.time_run(self.config, cache)
            metrics |= {f"{state} s": run.pop("s"), f"{state} GB": run.pop("GB")}
        return metrics | run

    def check_fit(self) -> dict[str, float]:
        """The manual's first Python example, up to its first prediction, with an empty cache."""
        example = (ROOT / "docs/python.md").read_text("utf-8").split("```")[1]
        program = example.removeprefix("python").partition("classifier.save")[0]
        seconds, peak_gb, _ = self.time_command(
            [sys.executable, "-c", program], self.create_directory()
        )
        return {"s": seconds, "GB": peak_gb}

    def check_study(self) -> dict[str, float]:
        """--seeds by --rates runs, with an empty compilation cache."""
        arguments = self.build_sweep_arguments(self.options.seeds, self.options.rates)
        command = [*SPOT, *arguments, f"--workdir={self.create_directory()}"]
        seconds, peak_gb, _ = self.time_command(command, self.create_directory())
        return {"s": seconds, "GB": peak_gb}

    def check_host(self) -> dict[str, float]:
        """Each further run of a study of --seeds by --rates, once its programs are compiled."""
        (seconds, host_seconds), scores = self.time_compiled_study(process_count=1, pin=False)
        run_count = self.options.seeds * self.options.rates
        metrics = {"s a run": seconds / run_count, "host s a run": host_seconds / run_count}
        for name, values in zip(("ZSL", "H"), np.transpose(scores), strict=True):
            metrics |= {name: values.mean(), f"{name} deviation": values.std(ddof=len(values) > 1)}
        return metrics

    def check_processes(self) -> dict[str, float]:
        """The `host` study on --processes processes and on one, each pinned to a core."""
        process_count = self.options.processes
        single_process, multi_process = (
            self.time_compiled_study(n, pin=True)[0] for n in (1, process_count)
        )
        return {
            "s on 1": single_process[0],
            f"s on {process_count}": multi_process[0],
            "host s on 1": single_process[1],
            f"host s on each of {process_count}": multi_process[1],
        }

    def check_gpu(self) -> dict[str, float]:
        """Prints each of --figures as soon as it is known. One that fails stops no other."""
        gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        # PCI_BUS_ID makes CUDA number the GPUs as `nvidia-smi` does.
        os.environ.update(CUDA_VISIBLE_DEVICES=gpu_id, CUDA_DEVICE_ORDER="PCI_BUS_ID")
        os.environ.setdefault("JAX_PLATFORMS", "cuda")  # Otherwise JAX may fall back to the CPU.
        print(f"JAX_PLATFORMS={os.environ['JAX_PLATFORMS']}, GPU {gpu_id}", flush=True)
        cold_run_seconds, failed_figures = math.nan, []
        for figure in self.options.figures:
            try:
                if figure == "run":
                    cold_run_seconds = self.measure_gpu_run()
                elif figure == "study":
                    self.measure_gpu_study(gpu_id, cold_run_seconds)
                elif figure == "paper":
                    config = f"{self.config.removesuffix(':paper')}:paper"
                    self.print_figure("paper, cold", self.time_run(config, self.create_directory()))
                elif self.checkout == ROOT:  # These scripts need this checkout's package.
                    self.compare_with_pytorch(figure)
            except (SystemExit, OSError, subprocess.CalledProcessError) as error:
                print(f"The figure `{figure}` failed: {error}", file=sys.stderr, flush=True)
                failed_figures.append(figure)
        if failed_figures:
            sys.exit(f"Failed figures: {', '.join(failed_figures)}. Repeat them with --figures.")
        return {}

    def measure_gpu_run(self) -> float:
        """Prints a cold and a warm run. Returns the cold run's seconds."""
        cache = self.create_directory()
        self.print_figure("one run, cold", cold_run := self.time_run(self.config, cache))
        self.print_figure("one run, warm", self.time_run(self.config, cache))
        return cold_run["s"]

    def measure_gpu_study(self, gpu_id: str, cold_run_seconds: float) -> None:
        """Prints a cold study's time, and the utilisation while its process repeats it.

        A study compiles each stage when it reaches it, so no interval of the first is free of
        compilation. The second has a new workdir, and all of it counts, from loading to the report.
        """
        title = f"{GPU_SEED_COUNT * GPU_RATE_COUNT} runs"
        workdirs = self.create_directory(), self.create_directory()
        arguments = self.build_sweep_arguments(GPU_SEED_COUNT, GPU_RATE_COUNT)
        command = [sys.executable, "-c", REPEATED_COMMAND, *workdirs, *arguments]
        log_path, samples_path = (self.create_directory() / name for name in ("log", "samples"))

        def read_report(process: subprocess.Popen) -> list[float]:
            line, log = process.stdout.readline(), log_path.read_text(errors="replace")
            if not line or "Failed:" in log:
                process.kill()
                sys.exit(log[-4000:])
            return json.loads(line)

        with record_utilisation(gpu_id, samples_path), log_path.open("w") as log_file:
            launch_time, streams = time.time(), {"stdout": subprocess.PIPE, "stderr": log_file}
            with self.start_process(command, self.create_directory(), **streams) as process:
                seconds = read_report(process)[1] - launch_time
                ratio = seconds / cold_run_seconds
                self.print_figure(f"{title}, cold", {"s": seconds, "times one cold run": ratio})
                start_time, end_time, compilation_count = read_report(process)
        metrics = {"s": end_time - start_time, "compilations": compilation_count}
        utilisation = summarize_utilisation(samples_path, start_time, end_time)
        self.print_figure(f"{title}, after compilation", metrics | utilisation)

    def compare_with_pytorch(self, figure: str) -> None:
        """Prints --stages, also beside `torch.compile` in a CUDA graph, or the image encoder."""
        script, *arguments = (
            ["computations.py", "stages", "--compiled", "--stages", *self.options.stages]
            if figure == "stages"
            else ["encoders.py", "--precision=bfloat16", "--images=1024", "--batch-sizes=64,256"]
        )
        command = [sys.executable, "-u", ROOT / "benchmarks" / script, *arguments]
        env = os.environ | self.build_variables(self.create_directory())
        subprocess.run(command, env=env, check=True)

    def print_figure(self, title: str, metrics: dict[str, float]) -> None:
        print_metrics(f"gpu, {self.label}, {title}", metrics)

    def time_run(self, config: str, cache: Path) -> dict[str, float]:
        """The seconds, peak memory and scores of `spot train` in a new workdir."""
        workdir = self.create_directory()
        command = [*SPOT, "train", f"--workdir={workdir}", f"--config={config}", *self.overrides]
        seconds, peak_gb, _ = self.time_command(command, cache)
        spot = json.loads((workdir / "results.json").read_text())["arms"]["spot"]
        return {"s": seconds, "GB": peak_gb, "ZSL": spot["zsl"], "H": spot["h"]}

    def time_command(self, command: list[str], cache: Path) -> Measurement:
        measurement = time_process(command, self.build_variables(cache), self.temporary_directory)
        if "Failed:" in measurement.log:  # A sweep continues after a failed run.
            sys.exit(measurement.log[-4000:])
        return measurement

    def time_compiled_study(self, process_count: int, pin: bool) -> tuple[np.ndarray, list]:
        """The slowest process's seconds and host seconds, minus those of a no-op rerun.

        Each process has one CPU device, and first compiles in a study of one run for each process.
        That can miss the policy's program for another count; --full-warm-up runs the whole study.
        Also returns the ZSL and H of each seed.
        """
        warm_up_workdir, timed_workdir = str(self.create_directory()), str(self.create_directory())
        axes = self.get_axes(self.options.seeds, self.options.rates)
        warm_up_axes = axes if self.options.full_warm_up else self.get_axes(process_count, 1)
        studies = [
            (warm_up_axes, warm_up_workdir),
            (axes, timed_workdir),
            (axes, timed_workdir),
        ]
        specification = json.dumps([self.config, self.overrides, studies])
        cores = sorted(os.sched_getaffinity(0))
        cache = self.temporary_directory / "cache"
        processes = []
        for index in range(process_count):
            command = [sys.executable, "-c", TIMED_STUDIES, specification]
            variables = {"OPENBLAS_NUM_THREADS": "1", "JAX_NUM_CPU_DEVICES": "1"}
            if process_count > 1:
                command.append("--distributed")
                variables |= {
                    "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{self.options.port}",
                    "SPOT_NUM_PROCESSES": str(process_count),
                    "SPOT_PROCESS_ID": str(index),
                }
            pinning = ["taskset", "-c", str(cores[index % len(cores)])] * pin
            processes.append(
                self.start_process([*pinning, *command], cache, variables, stdout=subprocess.PIPE)
            )
        outputs = [json.loads(x.communicate()[0].splitlines()[-1]) for x in processes]
        times = np.array([process_times for process_times, _ in outputs])
        return (times[:, 1] - times[:, 2]).max(axis=0), outputs[0][1]

    def start_process(self, command, cache: Path, variables=None, **streams) -> subprocess.Popen:
        env = os.environ | self.build_variables(cache) | (variables or {})
        return subprocess.Popen(
            command, cwd=self.temporary_directory, env=env, text=True, **streams
        )

    def build_variables(self, cache: Path) -> dict[str, str]:
        python_path = os.pathsep.join([str(self.checkout), os.environ.get("PYTHONPATH", "")])
        compiled = cache / "spot_jax/compiled"  # Named explicitly, for --distributed.
        compiled.mkdir(parents=True, exist_ok=True)
        return {
            "PYTHONPATH": python_path,
            "XDG_CACHE_HOME": str(cache),
            "JAX_COMPILATION_CACHE_DIR": str(compiled),
        }

    def build_sweep_arguments(self, seed_count: int, rate_count: int) -> list[str]:
        axes = self.get_axes(seed_count, rate_count)
        options = [f"--over={key}={','.join(map(str, values))}" for key, values in axes.items()]
        return ["sweep", *options, f"--config={self.config}", *self.overrides]

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    @staticmethod
    def get_axes(seed_count: int, rate_count: int) -> dict[str, list]:
        rates = (
            {"generator.learning_rate": list(LEARNING_RATES[:rate_count])} if rate_count > 1 else {}
        )
        return {"seed": list(range(seed_count))} | rates


def main() -> None:
    parser = build_parser(__doc__)
    checks = [name.removeprefix("check_") for name in vars(Benchmark) if name.startswith("check_")]
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--toy", action="store_true", help="the tests' data and small settings")
    parser.add_argument("--config", default="cub", help="a bundled config, as in cub:paper")
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--rates", type=int, default=1, choices=range(1, len(LEARNING_RATES) + 1))
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--full-warm-up", action="store_true", help="for `host` and `processes`")
    parser.add_argument("--port", type=int, default=18476, help="on loopback, for the processes")
    parser.add_argument("--warm", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--figures", nargs="+", choices=GPU_FIGURES, default=GPU_FIGURES, help="for `gpu`"
    )
    parser.add_argument(
        "--stages", nargs="+", default=["ppo"], help="for `gpu`; see computations.py"
    )
    options, overrides = parser.parse_known_args()
    for check in options.checks:
        for checkout in filter(None, (ROOT, options.baseline)):
            with create_temporary_directory() as directory:
                settings = (
                    call_in_subprocess(write_toy_data, directory / "toy") if options.toy else []
                )
                benchmark = Benchmark(checkout.resolve(), directory, options, settings + overrides)
                if metrics := getattr(benchmark, f"check_{check}")():
                    print_metrics(f"{check}, {benchmark.label}", metrics)


if __name__ == "__main__":
    main()
