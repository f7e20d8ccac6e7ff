"""Checks that whole runs agree across CPU devices and processes, and after faults."""

import argparse
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from harness import (
    ROOT,
    SPOT,
    CheckParser,
    create_temporary_directory,
    time_process,
    write_toy_data,
)

LOCAL_LAUNCHER = str(ROOT / "launch/local.sh")
CAPTURE_STDERR = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}


def run_to_completion(command: list[str], workdir: Path, **variables: str) -> dict:
    time_process([*command, f"--workdir={workdir}"], variables)
    results = json.loads((workdir / "results.json").read_text())
    del results["seconds"]
    return results


def check_devices(train_command: list[str], directory: Path) -> bool:
    """1, 3 and 4 devices, and 2 processes of 2, must score within 2 points of each other."""
    runs = {
        f"{count} devices": run_to_completion(
            train_command, directory / count, JAX_NUM_CPU_DEVICES=count
        )
        for count in "134"
    }
    runs["2 x 2"] = run_to_completion(
        [LOCAL_LAUNCHER, "2", *train_command, "--distributed"], directory / "hosts", DEVICES="2"
    )
    max_difference, single_device = 0.0, runs["1 devices"]["arms"]
    for name, results in runs.items():
        arms = results["arms"]
        difference = max(
            abs(arms[arm][key] - single_device[arm][key]) for arm in arms for key in ("zsl", "h")
        )
        max_difference = max(max_difference, difference)
        spot = arms["spot"]
        print(
            f"{name:<10} ZSL {spot['zsl']:.2f}, H {spot['h']:.2f}; any arm's gap {difference:.2f}"
        )
    return max_difference <= 2


def check_study(_train_command: list[str], directory: Path) -> bool:
    """A study on 2 processes, each killed once, must score within 0.5 of one device.

    It has 64 points on toy data.
    """
    components = {"generator__name": "gaussian", "classifier__name": "discriminant"}
    # Without noise, all scores are equal.
    overrides = write_toy_data(directory / "data", noise_scale=1, **components)
    sweep_command = [
        *(*SPOT, "sweep", "--config=cub", *overrides),
        *("--config.selector.name=transformer", "--config.selector.fallback=false"),
        "--over=selector.clip=0.05,0.1,0.2,0.4",
        "--over=selector.learning_rate=0.001,0.003,0.01,0.03",
        "--over=generator.shrinkage=0.2,0.4,0.6,0.8",
    ]
    # Each process writes its PID to a file, so that it can be killed.
    pid_wrapper = ["sh", "-c", 'echo $$ >"$0/$SPOT_PROCESS_ID.pid"; exec "$@"', str(directory)]
    pod_command = [
        LOCAL_LAUNCHER,
        "2",
        *pid_wrapper,
        *sweep_command,
        "--distributed",
        f"--workdir={directory / 'pod'}",
    ]
    variables = os.environ | {
        "DEVICES": "2",
        "JAX_NUM_CPU_DEVICES": "1",
        "SPOT_HEARTBEAT_SECONDS": "20",
    }

    def read_scores(name: str) -> dict:
        paths = (directory / name).glob("points/*/*/results.json")
        return {path.parts[-3]: json.loads(path.read_text())["arms"] for path in paths}

    for process_index in range(2):
        # The surviving process continues until the heartbeat timeout.
        target_count = len(read_scores("pod")) + 10
        with subprocess.Popen(
            pod_command, env=variables, **CAPTURE_STDERR | {"stderr": subprocess.DEVNULL}
        ) as job:
            while len(read_scores("pod")) < target_count and job.poll() is None:
                time.sleep(0.5)
            os.kill(int((directory / f"{process_index}.pid").read_text()), signal.SIGKILL)
        print(
            f"Killed process {process_index} at {len(read_scores('pod'))} points; "
            f"status {job.returncode}"
        )
    for command in (pod_command, [*sweep_command, f"--workdir={directory / 'alone'}"]):
        time_process(command, variables)
    distributed, single_device = read_scores("pod"), read_scores("alone")
    difference = max(
        abs(distributed[point][arm][key] - arms[arm][key])
        for point, arms in single_device.items()
        for arm in arms
        for key in ("zsl", "h")
    )
    distinct_count = len(
        {(arms["spot"]["zsl"], arms["spot"]["h"]) for arms in single_device.values()}
    )
    print(
        f"{len(distributed)} points, with {distinct_count} distinct scores; "
        f"the largest gap is {difference:.2f}"
    )
    return len(distributed) == 64 and difference <= 0.5 and distinct_count > 1


def check_faults(train_command: list[str], directory: Path) -> bool:
    """After ten kills and two full disks at random times, runs must match an uninterrupted run.

    If a run completes before its fault, the next one starts in a new workdir.
    """
    train_command, rng = [*train_command, "--config.checkpoint_seconds=0"], random.Random(0)
    # A private compilation cache, because a fault may corrupt it.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(directory / "compiled")}
    expected = run_to_completion(train_command, directory / "compiling", **cache)
    start_time = time.time()
    run_to_completion(train_command, directory / "timed", **cache)
    training_seconds = time.time() - max(start_time, (directory / "timed/run.json").stat().st_mtime)
    pending, workdirs = ["kill"] * 10 + ["full disk"] * 2, [directory / "0"]
    rng.shuffle(pending)
    while pending:
        workdir, delay = workdirs[-1], rng.uniform(0, training_seconds / 2)
        command = [*train_command, f"--workdir={workdir}"]
        with subprocess.Popen(command, env=os.environ | cache, **CAPTURE_STDERR) as process:
            next(line for line in process.stderr if line.startswith("workdir"))
            time.sleep(delay)
            if pending[-1] == "kill":
                process.kill()
            elif process.poll() is None:
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))  # No file can grow.
            log = process.stderr.read()
        if (workdir / "results.json").exists():
            workdirs.append(directory / str(len(workdirs)))
            continue
        completed_count = len(list(workdir.glob("checkpoints/**/result")))
        print(
            f"{pending.pop()} of run {workdir.name} after {delay:.1f} s, "
            f"{completed_count} stages done"
        )
        if process.returncode not in (1, -9) or "Traceback" in log:
            sys.exit(f"Status {process.returncode}:\n{log}")
    matches = [
        run_to_completion(train_command, workdir, **cache) == expected for workdir in workdirs
    ]
    print(f"{sum(matches)} of {len(matches)} runs ended with the uninterrupted run's results")
    return all(matches)


def wrap_check(check: Callable[[list[str], Path], bool]) -> Callable[[argparse.Namespace], None]:
    """Gives `check` a `spot train` command and a temporary directory, and exits if it fails."""

    @wraps(check)
    def run_check(options: argparse.Namespace) -> None:
        train_command = [*SPOT, "train", f"--config={options.config}", *options.overrides]
        with create_temporary_directory() as directory:
            if not check(train_command, directory):
                sys.exit(f"Failed: {check.__doc__}")

    return run_check


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    parser = CheckParser(__doc__)
    for name, check in (("devices", check_devices), ("faults", check_faults)):
        subparser = parser.add_check(name, wrap_check(check), has_overrides=True)
        subparser.add_argument("--config", default="demo")
    parser.add_check("study", wrap_check(check_study)).set_defaults(config="cub")
    parser.run_check()


if __name__ == "__main__":
    main()
