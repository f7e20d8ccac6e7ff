"""Scenarios that the multi-device and multi-process tests run in child processes.

`python tests/pods.py SCENARIO DIRECTORY` writes its results to DIRECTORY/PROCESS_INDEX.json.
"""

import contextlib
import errno
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import loops
import numpy as np
import toy
from jax.tree_util import Partial

from spot_jax.core import mapping, stacks
from spot_jax.core.stages import FailedRunsError, Scope, Stages
from spot_jax.errors import Interrupted, SpotError, is_retriable
from spot_jax.job import train_and_evaluate
from spot_jax.method.pools import generate_pools
from spot_jax.method.runs import Run
from spot_jax.runtime import hosts, runner, storage, workdir
from spot_jax.runtime.checkpoints import Checkpoints
from spot_jax.runtime.cluster import join_cluster
from spot_jax.runtime.coordination import Coordinator, coordinate_hosts
from spot_jax.runtime.history import History
from spot_jax.selection.base import TrainingData
from spot_jax.sweep import TpeSearch, grid, sweep

ROOT = Path(__file__).parent.parent
TASK_COUNT = 7  # Not divisible by 3 or 4.
FAST_SETTINGS = {
    "generator__name": "gaussian",
    "classifier__name": "discriminant",
    "episodes__reward": 1,
}
STUDIES = {
    "shared": grid({"selector.clip": [0.1, 0.2]}),  # All points share one generator.
    "killed": grid({"selector.clip": [0.1, 0.2], "seed": [1, 2]}),
    "adaptive": TpeSearch({"selector.clip": [0.1, 0.2], "seed": [1, 2]}, 2, batch_size=1),
}


def get_optimizer_moments(state):
    return {"moments": jax.tree.leaves(state.opt_state)}


def init_with_noise(init_fn, key):
    """Adds noise, since the policy's last layer starts at 0, which zeroes the other gradients."""
    state, rng = init_fn(key), np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape), state.params)
    return state.replace(params=params)


class SingleStepStages(Stages):
    def request(self, scope, name, *arguments):
        if name == "selector/ppo":
            (loop,) = arguments
            changes = {
                "init": Partial(init_with_noise, loop.init),
                "result": Partial(get_optimizer_moments),
            }
            arguments = [loop.replace(num_steps=1, **changes)]
        return super().request(scope, name, *arguments)


def compute_selector_gradient(_directory=None):
    """Adam's moments after the selector's first update: the gradient, and its square."""
    changes = {"selector__name": "transformer", "selector__epochs": 1, "selector__episodes": 2}
    recipe = toy.make_recipe(generator__name="gaussian", classifier__name="discriminant", **changes)
    (run,) = generate_pools([Run(toy.make_task()[0], recipe, stages := SingleStepStages(0))])
    data = TrainingData(run.reward, recipe.classifier, 4, stages)
    (trained,) = recipe.selector.train_batch([(recipe.selector, data)])
    return {"gradient": [np.ravel(x).tolist() for x in trained["policy"]["moments"]]}


def compute_gram_matrix(x):
    return x.T @ x


def measure_stacks():
    """The Gram matrices, each local device's task indices, and the FLOPs of one device."""
    grams = mapping.map_runs(partial(compute_gram_matrix, n * loops.X) for n in range(TASK_COUNT))
    (index_stack,) = stacks.build_stacks(
        [partial(compute_gram_matrix, n) for n in range(TASK_COUNT)], lambda n, _: n
    )
    (product_stack,) = stacks.build_stacks(
        [partial(compute_gram_matrix, loops.X)] * 12, lambda n, _: n
    )
    return {
        "grams": [x.tolist() for x in grams],
        "task_indices": index_stack.stack_arguments()[0].tolist(),
        "flops": mapping._lower_stack(product_stack, False).compile().cost_analysis()["flops"],
    }


def train_named_loops(directory, loops_by_name, coordinator=None):
    """The loops' results, or the error message's prefix for each loop that failed."""
    runner._MIN_SAVED_SECONDS = 0  # Saves even the shortest loop's result.
    stages = loops.create_stages(directory, coordinator or Coordinator(None), 1e9)
    with contextlib.suppress(FailedRunsError):
        loops.train_named_loops(stages, loops_by_name)
    results = (stages.request(Scope.RUN, name).store.results[name] for name in loops_by_name)
    return [
        str(result).partition(" by step")[0]
        if isinstance(result, SpotError)
        else {key: x.astype(float).tolist() for key, x in result.items()}
        for result in results
    ]


def capture_outcome(function):
    try:
        return function()
    except Interrupted as error:
        return error.signal_number
    except (SpotError, OSError) as error:
        return f"{isinstance(error, OSError)}: {error}"


def train_counting_loops(directory, coordinator=None):
    """Trains a batch of loops of different lengths. The loss of the second becomes NaN."""
    limits = enumerate([1e12, 100, 1e12, 1e12, 1e12])
    loops_by_name = {
        f"count-{n}": loops.create_counting_loop(300 + n, limit) for n, limit in limits
    }
    return train_named_loops(directory, loops_by_name, coordinator)


def train_regression_sweep(directory):
    """Trains several collective loops, so that each runs on a single device."""
    loops_by_name = {f"point-{n}": loops.create_regression_loop(loops.X / n) for n in range(1, 4)}
    return [result["kernel"] for result in train_named_loops(directory, loops_by_name)]


def train_until_signal(shared_directory, directory):
    """Calls `train_counting_loops`. Only the last process gets SIGTERM, after the first step."""

    def add_and_signal(*arguments, add=History.add):
        add(*arguments)
        if jax.process_index() == jax.process_count() - 1:
            signal.raise_signal(signal.SIGTERM)
        while not coordinator.get_stop_signal():
            time.sleep(0.01)

    with (
        coordinate_hosts(shared_directory) as coordinator,
        mock.patch.object(History, "add", add_and_signal),
    ):
        result = capture_outcome(lambda: train_counting_loops(directory, coordinator))
        coordinator.wait_for_hosts()
        hosts.run_on_all_hosts(dict)
    return result


def run_study(directory, name, signal_number=None, process_index=None):
    """Runs a sweep, and returns each run's scores and the stages that this process has written.

    The process `process_index` gets `signal_number` once it has written its first stage.
    """
    written_stages = []

    def write_and_signal(checkpoints, *arguments, write=Checkpoints.write):
        write(checkpoints, *arguments)
        written_stages.append(checkpoints.directory.relative_to(directory / name).as_posix())
        if jax.process_index() == process_index:
            os.kill(os.getpid(), signal_number)

    config = toy.make_config(data__dir=directory, **FAST_SETTINGS)
    with mock.patch.object(Checkpoints, "write", write_and_signal):
        rows = sweep(config, STUDIES[name], directory / name, prune=name == "adaptive")
    return {"scores": {row.point.name: row.mean for row in rows}, "written": written_stages}


def run_device_scenario(shared_directory):
    directory = shared_directory / f"process-{jax.process_index()}"
    return compute_selector_gradient() | {
        "stack": measure_stacks(),
        "regression": train_named_loops(directory, {"regression": loops.create_regression_loop()})[
            0
        ]["kernel"],
        "swept_kernels": train_regression_sweep(directory),
        "signal": [
            train_until_signal(shared_directory, directory / name) for name in ("resumed", "moved")
        ],
        "resumed": train_counting_loops(directory / "resumed"),
    }


def run_host_scenario(directory):
    index, device_results = jax.process_index(), run_device_scenario(directory)

    def acquire_lock(path, **changes):
        with workdir.lock_workdir(path, {"config": changes, "files": [], "started_on": {}}):
            return "locked"

    def raise_stale_handle():
        raise OSError(errno.ESTALE, "Stale file handle")

    def is_error_retriable_on_this_host():
        try:
            hosts.run_on_primary_host(raise_stale_handle)
        except OSError as error:
            return is_retriable(error)

    def write_and_read_checkpoint():
        checkpoints = Checkpoints(directory / f"process-{index}/arrays")
        checkpoints.write({"full": np.full(2, index), "empty": np.zeros((0, 3))})
        return {name: [x.shape, x.tolist()] for name, x in checkpoints.read().items()}

    workdir._PROBE_SECONDS = 0
    return device_results | {
        "restored_regression": train_named_loops(
            directory / "process-0", {"regression": loops.create_regression_loop(0 * loops.X)}
        )[0]["kernel"],
        "checkpoint": write_and_read_checkpoint(),
        "long_value": hosts.run_on_primary_host(lambda: "é" * 5000 + str(index)),
        "unwritable": capture_outcome(
            lambda: hosts.run_on_primary_host(lambda: storage.write_bytes(directory, b""))
        ),
        "stale_handle": is_error_retriable_on_this_host(),
        "unshared": capture_outcome(lambda: acquire_lock(directory / f"unshared-{index}")),
        "mismatched": capture_outcome(lambda: acquire_lock(directory / "mismatched", seed=index)),
        "stopped_study": capture_outcome(lambda: run_study(directory, "shared", signal.SIGTERM, 1)),
        "result_count_when_stopped": hosts.run_on_primary_host(
            lambda: len(list(directory.glob("shared/points/*/*/results.json")))
        ),
        "shared": run_study(directory, "shared"),
        "killed": run_study(directory, "killed"),
        "adaptive": run_study(directory, "adaptive"),
        "run": train_and_evaluate(toy.make_config(data__dir=directory), directory / "run"),
    }


if __name__ == "__main__":
    is_distributed, directory = sys.argv[1] not in ("gradient", "devices"), Path(sys.argv[2])
    scenarios = {
        "gradient": compute_selector_gradient,
        "devices": run_device_scenario,
        "hosts": run_host_scenario,
    } | {
        f"kill-{n}": partial(
            run_study, name="killed", signal_number=signal.SIGKILL, process_index=n
        )
        for n in range(2)
    }
    with join_cluster(is_distributed):
        results = scenarios[sys.argv[1]](directory)
        (directory / f"{jax.process_index()}.json").write_text(json.dumps(results))
