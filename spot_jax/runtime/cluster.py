"""Opt-in initialisation of a multi-process job."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

from spot_jax.core.progress import log
from spot_jax.errors import PeerDisconnectedError, SpotError

_ADDRESS_VARIABLE = "JAX_COORDINATOR_ADDRESS"
_COUNT_VARIABLE, _INDEX_VARIABLE = "SPOT_NUM_PROCESSES", "SPOT_PROCESS_ID"
_HEARTBEAT_VARIABLE, _JOIN_VARIABLE = "SPOT_HEARTBEAT_SECONDS", "SPOT_JOIN_SECONDS"
_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def join_cluster(distributed: bool = True) -> Iterator[bool]:
    """Run as one of a job's processes, if `distributed`. Yields whether this process prints.

    It must precede any use of a device. If one process fails, the others exit within the
    heartbeat timeout.
    """
    if not distributed:
        if (count := max(_parse_integer(_COUNT_VARIABLE, 1), jax.process_count())) > 1:
            raise SpotError(f"This is one of a job's {count} processes. Give each --distributed.")
        yield True
        return
    _initialize_distributed()
    level = log.level
    if jax.process_index():
        log.setLevel(logging.ERROR)
    try:
        yield jax.process_index() == 0
        multihost_utils.sync_global_devices("the end")
    except (RuntimeError, ValueError) as error:
        if not re.search("gloo|nccl|UNAVAILABLE|DEADLINE_EXCEEDED", str(error), re.IGNORECASE):
            raise
        raise PeerDisconnectedError(
            f"Lost contact with another process ({error}). Run the same command again to resume."
        ) from error
    finally:
        log.setLevel(level)


def _initialize_distributed() -> None:
    # JAX's own handler would stop SIGTERM from terminating a process that has nothing to save yet.
    jax.config.update("jax_enable_preemption_service", False)
    heartbeat_timeout = _parse_integer(_HEARTBEAT_VARIABLE, 60)
    join_timeout = _parse_integer(_JOIN_VARIABLE, 300)
    options = (
        _read_process_variables()
        if _COUNT_VARIABLE in os.environ or _INDEX_VARIABLE in os.environ
        else {}
    )
    if "coordinator_bind_address" in options:
        jax.config.update("jax_check_proxy_envs", False)  # It would warn even of no_proxy.
    # On timeout JAX aborts the process, so this must be logged beforehand.
    peer_template = "all {num_processes} processes to join at {coordinator_address}"
    log.info(
        "Waiting up to %d s (%s) for %s.",
        join_timeout,
        _JOIN_VARIABLE,
        peer_template.format(**options) if options else "the job's other processes to join",
    )
    try:
        jax.distributed.initialize(
            **options,
            initialization_timeout=join_timeout,
            heartbeat_timeout_seconds=heartbeat_timeout,
            shutdown_timeout_seconds=heartbeat_timeout,
        )
    except (RuntimeError, ValueError) as error:
        raise SpotError(
            f"Could not join the job's other processes: {error} Outside a TPU pod or Slurm, set "
            f"{_ADDRESS_VARIABLE} (process 0's HOST:PORT), {_COUNT_VARIABLE} and {_INDEX_VARIABLE}."
        ) from error


def _read_process_variables() -> dict[str, Any]:
    """Options of `jax.distributed.initialize` from the environment, without cluster detection."""
    address = os.environ.get(_ADDRESS_VARIABLE, "")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        raise SpotError(f"{_ADDRESS_VARIABLE} must be process 0's HOST:PORT, not '{address}'.")
    return {
        "coordinator_address": address,
        "num_processes": _parse_integer(_COUNT_VARIABLE),
        "process_id": _parse_integer(_INDEX_VARIABLE),
        "cluster_detection_method": "deactivate",
    } | ({"coordinator_bind_address": address} if host == _LOOPBACK else {})


def _parse_integer(variable: str, default: int | str = "") -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise SpotError(f"{variable} must be a non-negative integer, not '{text}'.")
    return int(text)
