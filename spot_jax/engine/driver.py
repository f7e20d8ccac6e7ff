"""The driver of all runs. A single run is a study of one job."""

import contextlib
import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from spot_jax.config.digest import compute_digest
from spot_jax.core.progress import log
from spot_jax.core.stacks import halve_max_width, reset_max_width
from spot_jax.core.stages import FailedRunsError, Scope, Store, map_requests, run_stage
from spot_jax.engine import outputs
from spot_jax.engine.callbacks import Callback, collect_scores, send_metrics
from spot_jax.engine.jobs import Job
from spot_jax.engine.scheduling import assign_hosts, sort_jobs, split_into_batches
from spot_jax.errors import CallbackError, Interrupted, SpotError, is_out_of_memory
from spot_jax.method.algorithm import train_runs
from spot_jax.method.runs import Run
from spot_jax.report.results import evaluate_runs
from spot_jax.runtime import hosts, layout, storage, workdir
from spot_jax.runtime.coordination import Coordinator, coordinate_hosts
from spot_jax.runtime.runner import WorkdirStages
from spot_jax.runtime.storage import Location
from spot_jax.runtime.stores import CheckpointStore, RemoteStore, get_failure_marker

type Results = dict[str, Any]


class _Pending(NamedTuple):
    """What a job still has to write, and its `results` if only its model or its report is lost."""

    outputs: Sequence[str]
    results: Results | None


def run_jobs(
    jobs: Sequence[Job],
    root: Location,
    tolerate_failures: bool = False,
    start_time: float | None = None,
    callback: Callback | None = None,
) -> list[Results | str]:
    """Finishes the jobs, resuming what their workdirs hold. Every process of a cluster calls this.

    Args:
      root: a directory that all hosts share.
      tolerate_failures: whether a job that fails leaves `failure.json`, and the others continue.
      start_time: the reading of `time.monotonic` from which the first batch's total time counts.
      callback: receives the metrics of this host's jobs. Its exception stops all the jobs.

    Returns:
      Each job's results, or the message of its failure.

    Raises:
      SpotError: before any training, if a job's settings, data or workdir are rejected.
    """
    _check_hosts_agree(jobs)
    states = dict(zip(jobs, _read_states(jobs), strict=True))
    outcomes: dict[Job, Results | str] = {job: x.results for job, x in states.items() if x.results}
    pending = sort_jobs([job for job, x in states.items() if x.outputs or not x.results])
    if len(jobs) > 1:
        log.info("%d of %d runs are left to do", len(pending), len(jobs))
    if not pending:
        if len(jobs) == 1:
            log.info("workdir: %s, where this run has already finished", jobs[0].workdir)
        return [outcomes[job] for job in jobs]
    workdir.check_shared_directory(root)
    host_by_job = dict(zip(pending, assign_hosts(len(pending), jax.process_count()), strict=True))
    with coordinate_hosts(root) as coordinator:
        is_only_run = len(jobs) == 1 and jobs[0].shared_directory is None
        worker = _Worker(states, host_by_job, coordinator, tolerate_failures, is_only_run, callback)
        error: BaseException | None = None
        try:
            worker.run(start_time or time.monotonic())
        except Interrupted as interruption:
            coordinator.request_stop(interruption.signal_number)
        except Exception as caught:
            error = caught.__cause__ if isinstance(caught, CallbackError) else caught
            coordinator.request_stop()
        coordinator.wait_for_hosts()

        def report_outcomes() -> tuple[int, list[Results | str]]:
            if error:
                raise error
            return coordinator.get_stop_signal(), [
                worker.outcomes.get(job, "") for job in worker.jobs
            ]

        signals, by_host = zip(*hosts.run_on_all_hosts(report_outcomes), strict=True)
    pending_outcomes = [x for host_outcomes in by_host for x in host_outcomes]
    # A study's caller may start further jobs, so it stops even if these have all finished.
    if any(signals) and (tolerate_failures or not all(pending_outcomes)):
        raise Interrupted(max(signals))
    outcomes.update(zip(pending, pending_outcomes, strict=True))
    return [outcomes[job] for job in jobs]


def _check_hosts_agree(jobs: Sequence[Job]) -> None:
    if jax.process_count() == 1:
        return
    first, *others = hosts.run_on_all_hosts(lambda: [compute_digest(x.identity) for x in jobs])
    if any(len(digests) != len(first) for digests in others):
        raise SpotError(
            f"The processes have different numbers of runs: {[len(x) for x in (first, *others)]}. "
            "Use the same arguments on every host."
        )
    for job, *digests in zip(jobs, first, *others, strict=True):
        if len(set(digests)) > 1:
            workdir.check_hosts_agree(job.identity)


def _read_states(jobs: Sequence[Job]) -> list[_Pending]:
    """Each host reads some of the workdirs."""
    count = jax.process_count()

    def read_state(job: Job) -> _Pending:
        if results := workdir.read_finished_results(job.workdir, job.identity):
            return _Pending(
                outputs.list_missing_outputs(job.workdir, results, job.outputs, job.settings),
                results,
            )
        return _Pending(job.outputs, None)

    by_host = hosts.run_on_all_hosts(
        lambda: list(map(read_state, jobs[jax.process_index() :: count]))
    )
    return [_Pending(*by_host[index % count][index // count]) for index in range(len(jobs))]


def _split_group_in_half(group: list[Job]) -> list[list[Job]]:
    """The second half and then the first, so that a stack pops them in order."""
    return [group[len(group) // 2 :], group[: len(group) // 2]]


class _Worker:
    """Runs one host's jobs, batch by batch, without a collective."""

    def __init__(
        self,
        states: dict[Job, _Pending],
        host_by_job: dict[Job, int],
        coordinator: Coordinator,
        tolerate_failures: bool,
        is_only_run: bool,
        callback: Callback | None,
    ) -> None:
        self.jobs = [job for job, host in host_by_job.items() if host == jax.process_index()]
        self.outcomes: dict[Job, Results | str] = {}
        self._states, self._coordinator, self._callback = states, coordinator, callback
        self._tolerate_failures, self._is_only_run = tolerate_failures, is_only_run
        # The last host that needs a directory writes it. If an earlier one needs it too, the last
        # has it in its first batch, so no host waits long, and none waits for an earlier one.
        self._writers = {
            job.get_stage_directory(x): host for job, host in host_by_job.items() for x in Scope
        }
        self._stores: dict[tuple[str, Location | None], Store] = {}
        self._max_group_size = len(self.jobs)  # Lowered when a group runs out of memory.

    def run(self, start_time: float) -> None:
        reset_max_width()
        for batch in split_into_batches(self.jobs):
            self._coordinator.check_interrupt()
            keys = {(job.keys[x], job.get_stage_directory(x)) for job in batch for x in Scope}
            # Jobs that share a store are adjacent, so one that this batch lacks is finished.
            self._stores = {
                key: self._stores.get(key) or self._create_store(key[1]) for key in keys
            }
            with contextlib.ExitStack() as stack:
                self._run_batch(batch, stack, start_time)
            start_time = time.monotonic()

    def _run_batch(
        self, batch: Sequence[Job], stack: contextlib.ExitStack, start_time: float
    ) -> None:
        """Trains the jobs together. After an error, it retries the others in smaller groups."""
        stages = {}
        for job in batch:
            try:
                stages[job] = self._open_workdir(job, stack, start_time)
            except OSError:
                raise
            except SpotError as error:
                self._record_failure(job, error)
        groups = [list(stages)]
        while groups:
            group = [job for job in groups.pop() if job not in self.outcomes]
            if len(group) > self._max_group_size:
                groups += _split_group_in_half(group)
            elif group:
                groups += self._try_group({job: stages[job] for job in group})
                if groups:  # The finished jobs' arrays must not take the remaining jobs' memory.
                    stores = {
                        x
                        for remaining in groups
                        for job in remaining
                        for x in stages[job].stores.values()
                    }
                    self._clear_stores(keep=stores)

    def _try_group(self, stages: dict[Job, WorkdirStages]) -> list[list[Job]]:
        """Finishes the jobs, or returns the groups of them to retry, with the first group last."""
        group = list(stages)
        try:
            self._finish_jobs(stages)
        except CallbackError, Interrupted, OSError:
            raise
        except Exception as error:
            errors = error.errors if isinstance(error, FailedRunsError) else {}
            if failed := [job for job in group if stages[job] in errors]:
                for job in failed:
                    self._record_failure(job, errors[stages[job]])
                return [group]
            # The error identifies no run, as with a singular matrix or an exception in a plug-in.
            if is_out_of_memory(error):
                # Dispatch is asynchronous, so a cached array may itself be a failed allocation.
                self._clear_stores()
                self._max_group_size = -(-len(group) // 2)
                if halve_max_width() or len(group) > 1:
                    return [group]
                reset_max_width()  # This run fits at no width, so the others keep the full width.
                self._max_group_size = len(self.jobs)
            elif len(group) > 1:
                return _split_group_in_half(group)
            self._record_failure(group[0], error)
        return []

    def _clear_stores(self, keep: Collection[Store] = ()) -> None:
        """Frees the results in memory. Persisted ones are read again if they are needed."""
        for store in self._stores.values():
            if store not in keep:
                store.results.clear()

    def _create_store(self, directory: Location | None) -> Store:
        if directory is None:
            return Store()
        if self._writers[directory] == jax.process_index():
            return CheckpointStore(directory)
        return RemoteStore(directory, self._writers[directory], self._coordinator)

    def _open_workdir(
        self, job: Job, stack: contextlib.ExitStack, start_time: float
    ) -> WorkdirStages:
        stack.enter_context(workdir.lock_local_workdir(job.workdir, job.identity))
        log.info("workdir: %s", job.workdir)
        if job.shared_directory is None:  # Otherwise the run may have no checkpoints of its own.
            outputs.check_no_other_model(job.workdir)
        if self._tolerate_failures:
            (job.workdir / layout.FAILURE).unlink(missing_ok=True)
        stages = WorkdirStages(
            job.settings.seed,
            {
                scope: self._stores[job.keys[scope], job.get_stage_directory(scope)]
                for scope in Scope
            },
            self._is_only_run,
            workdir=job.workdir,
            checkpoint_seconds=job.settings.checkpoint_seconds,
            coordinator=self._coordinator,
            start_time=start_time,
            label=job.label,
            report_metrics=self._callback and partial(send_metrics, self._callback, job),
        )

        @stack.callback
        def save_unfinished_records() -> None:
            if not isinstance(self.outcomes.get(job), dict):
                with contextlib.suppress(OSError):  # The error that ended the run is reported.
                    stages.save_records()

        return stages

    def _finish_jobs(self, stages: dict[Job, WorkdirStages]) -> None:
        requests = (x.request(Scope.DATASET, "dataset", job) for job, x in stages.items())
        datasets = run_stage(map_requests(lambda job: job.load_dataset().sample_side()), requests)
        runs = []
        for (job, job_stages), dataset in zip(stages.items(), datasets, strict=True):
            if dataset.record:  # A drawn class split.
                storage.write_json(job.workdir / layout.SPLIT, dataset.record)
            runs.append(Run(dataset.task, job.requirements.recipe, job_stages, dataset.side))
        for job, evaluation in zip(stages, evaluate_runs(train_runs(runs), datasets), strict=True):
            expected, results = self._states[job]
            results = results or outputs.build_results(
                job.settings, evaluation, stages[job].get_seconds()
            )
            scores = collect_scores(results)
            for stage, values in scores.items():
                stages[job].records.add(stage, values, 0)
            stages[job].save_records()
            with_figures = job.shared_directory is None  # A sweep exports those of its own page.
            outputs.write_outputs(
                job.workdir, expected, results, job.settings, evaluation, with_figures
            )
            self.outcomes[job] = results
            if self._callback and not self._states[job].results:
                for stage, values in scores.items():
                    send_metrics(self._callback, job, stage, 0, values)

    def _record_failure(self, job: Job, error: Exception) -> None:
        if not self._tolerate_failures:
            raise error
        message = str(error) if isinstance(error, SpotError) else repr(error)
        self.outcomes[job] = self._states[job].results or message
        log.error("%s failed: %s", job.workdir, message)
        if not self._states[job].results:
            storage.write_json(job.workdir / layout.FAILURE, {"error": message})
        for directory in {job.get_stage_directory(scope) for scope in Scope} - {job.workdir}:
            if directory and self._writers[directory] == jax.process_index():
                self._coordinator.publish_marker(get_failure_marker(directory))
