"""Samples a GPU's utilisation with `nvidia-smi`."""

import contextlib
import math
import subprocess
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

_SAMPLE_INTERVAL_MS = 100


@contextlib.contextmanager
def record_utilisation(gpu_id: str, log_path: Path) -> Iterator[None]:
    """Logs the percentage of the time in which the GPU runs any kernel, with timestamps."""
    query = ["--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits"]
    command = ["nvidia-smi", f"--id={gpu_id}", *query, f"--loop-ms={_SAMPLE_INTERVAL_MS}"]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log) as process:
        try:
            yield
        finally:
            process.terminate()


def summarize_utilisation(log_path: Path, start_time: float, end_time: float) -> dict[str, float]:
    """The mean of the samples between two Unix times, which is NaN if there are none."""
    samples = []
    # The text after the last newline may be a truncated sample.
    for line in log_path.read_text().split("\n")[:-1]:
        timestamp, _, percentage = line.partition(", ")
        if percentage.isdigit():  # A GPU without the counter reports "[N/A]".
            sample_time = datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f").timestamp()
            if start_time <= sample_time <= end_time:
                samples.append(int(percentage))
    mean = sum(samples) / len(samples) if samples else math.nan
    return {"utilisation %": mean, "samples": len(samples)}
