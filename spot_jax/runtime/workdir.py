"""A run's workdir: its identity file, and its lock."""

import contextlib
import copy
import errno
import hashlib
import json
import re
import time
from collections.abc import Collection, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import filelock
import jax
from ml_collections import ConfigDict, FrozenConfigDict

from spot_jax.config import resolve
from spot_jax.config.defaults import NON_METHOD_KEYS
from spot_jax.config.resolution import flatten
from spot_jax.config.upgrade import upgrade_settings
from spot_jax.core.progress import log
from spot_jax.errors import SpotError
from spot_jax.runtime import devices, hosts, migration, storage
from spot_jax.runtime.layout import ARCHIVE, RESERVED_NAMES, RESULTS
from spot_jax.runtime.lease import hold_lease, watch_lease
from spot_jax.runtime.storage import Location, read_json, write_json

_WORKDIR_FORMAT = 4
_IDENTITY_FILE = "run.json"
_PROBE_SECONDS = 90.0  # NFS may cache a failed directory lookup for a minute.
_RESULT_KEYS = {"format", "arms", "config", "data", "seconds"}

_locked_workdirs: list[Location] = []  # Locked by this job, and so verified as shared.


def build_identity(
    config: FrozenConfigDict,
    files: tuple[dict[str, Any], ...],
    machine: dict[str, Any],
    partition: dict[str, str] | None = None,
) -> dict[str, Any]:
    """The identity of a run. Data is compared by content, and `machine` is informational.

    Args:
      partition: anything else that determines how the files' rows are used.
    """
    settings = {key: x for key, x in config.to_dict().items() if key not in NON_METHOD_KEYS}
    run = {"config": settings, "files": list(files), "started_on": machine}
    return run | {"cut": partition} if partition else run


def restore_initial_settings(
    config: ConfigDict, workdir: str | Location | None, explicit_keys: Collection[str] = ()
) -> ConfigDict:
    """`config`, with its defaults replaced by those of the earlier release that began the run.

    Args:
      explicit_keys: keys that the user has set, even if to the current default.
    """
    if not workdir:
        return config
    directory = storage.parse_location(workdir)
    stored = hosts.run_on_primary_host(lambda: _read_identity(directory))
    if not (stored and "begun_in_format" in stored):
        return config
    # The demo of formats 1 and 2 used "glyphs".
    if config.data.get("format") == "symbols" and stored["begun_in_format"] < 3:
        config = copy.deepcopy(config)
        config.data.format = "glyphs"
    restored_config, keys = migration.add_former_defaults(config, stored["config"])
    stored_values = dict(flatten(stored["config"]))
    current_values = dict(flatten(resolve(config).to_dict()))
    if conflicting_keys := [key for key in keys if key in explicit_keys]:
        conflicts = (
            {key: values.get(key) for key in conflicting_keys}
            for values in (stored_values, current_values)
        )
        raise _create_mismatch_error(directory, _list_differences(*conflicts))
    if keys:
        retained_settings = ", ".join(f"{key}={stored_values[key]}" for key in keys)
        log.info("An earlier release began this run, which keeps %s.", retained_settings)
    return restored_config


def build_splits_identity(first_identity: dict[str, Any]) -> dict[str, Any]:
    """The identity of a run over several splits, from that of its first split.

    The others have identity files in their own directories, so that splits can be added later.
    """
    return first_identity | {"cut": first_identity.get("cut", {}) | {"splits": "several"}}


def get_default_workdir(run: dict[str, Any]) -> Path:
    """A directory under `runs/` whose name is determined by the config and the data."""
    config = run["config"]
    data = [file["sha256"] for file in run["files"]] + sorted(run.get("cut", {}).items())
    content = json.dumps([config, data], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()[:8]
    generator = re.sub(r"[^+]*:", "", config["generator"]["name"])  # Without a plugin's path.
    return Path("runs", f"{config['name']}-{config['recipe']}-{generator}-{digest}")


def read_finished_results(workdir: Location, run: dict[str, Any]) -> dict[str, Any] | None:
    """The results of `run`, if they are complete. It takes no lock, and writes nothing."""
    if not (storage.exists(workdir / RESULTS) and (stored := _read_identity(workdir))):
        return None
    _check_same_run(workdir, stored, run)
    return storage.read_optional_json(workdir / RESULTS, _validate_results, "it is regenerated")


def _validate_results(results: dict[str, Any]) -> dict[str, Any]:
    if missing_keys := _RESULT_KEYS - results.keys():
        raise ValueError(f"The results lack {sorted(missing_keys)}.")
    return results


@contextlib.contextmanager
def lock_workdir(workdir: Location, run: dict[str, Any]) -> Iterator[None]:
    """Locks `workdir` for `run`, or raises. Process 0 holds the lock or lease for all hosts."""
    check_hosts_agree(run)
    check_shared_directory(workdir)
    with contextlib.ExitStack() as stack:
        owner = hosts.run_on_primary_host(
            lambda: stack.enter_context(lock_local_workdir(workdir, run))
        )
        if owner and not (isinstance(workdir, Path) or hosts.is_primary_host()):
            stack.enter_context(watch_lease(workdir, owner))
        _locked_workdirs.append(workdir)
        stack.callback(_locked_workdirs.remove, workdir)
        yield


@contextlib.contextmanager
def lock_local_workdir(workdir: Location, run: dict[str, Any]) -> Iterator[str | None]:
    """`lock_workdir` by this process alone. Yields the owner of the lease, if it has taken one."""
    with contextlib.ExitStack() as stack:
        owner = None
        if isinstance(workdir, Path):
            stack.enter_context(_lock_directory(workdir))
        elif not _is_locked(workdir):
            owner = stack.enter_context(hold_lease(workdir))
        _verify_or_write_identity(workdir, run)
        yield owner


def _is_locked(directory: Location) -> bool:
    return any(f"{directory}/".startswith(f"{root}/") for root in _locked_workdirs)


def check_shared_directory(directory: Location) -> None:
    """Raises if some process cannot see what process 0 writes in `directory`."""
    if jax.process_count() == 1 or _is_locked(directory):
        return
    probe = directory / hosts.create_shared_name(".probe")

    def is_visible() -> bool:
        deadline = time.monotonic() + _PROBE_SECONDS
        while not (probe_exists := probe.exists()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return probe_exists

    hosts.run_on_primary_host(lambda: storage.write_bytes(probe, b""))
    failed_indices = [
        str(index)
        for index, can_read in enumerate(hosts.run_on_all_hosts(is_visible))
        if not can_read
    ]
    hosts.run_on_primary_host(probe.unlink)
    if failed_indices:
        raise SpotError(
            f"The hosts do not share {directory}: process {', '.join(failed_indices)} cannot "
            "see what process 0 writes there. Give a --workdir in a bucket or on a shared file "
            "system."
        )


def check_hosts_agree(run: dict[str, Any]) -> None:
    """Raises if the processes differ in the identity of `run`."""
    first, *others = hosts.run_on_all_hosts(lambda: run)
    for index, other in enumerate(others, 1):
        if differences := _list_run_differences(first, other) + _list_machine_differences(
            first, other
        ):
            details = "\n".join(differences)
            raise SpotError(
                f"Process 0 (there) and process {index} (here) differ:\n{details}\n"
                "Use the same arguments, data and environment on every host."
            )


@contextlib.contextmanager
def _lock_directory(workdir: Path) -> Iterator[None]:
    """Uses only kernel locks, since any other kind would remain after a preemption."""
    workdir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(workdir / ".lock", fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise SpotError(
                f"{workdir} is in use by a running job. Stop it, or give another --workdir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK):  # A file system without locks.
                raise
        yield


def _verify_or_write_identity(workdir: Location, run: dict[str, Any]) -> None:
    if stored := _read_identity(workdir):
        _check_same_run(workdir, stored, run)
        if stored["format"] < _WORKDIR_FORMAT:
            _migrate_workdir(workdir, stored)
        if changes := _list_machine_differences(stored, run):
            log.warning(
                "Warning: %s was started in another environment:\n%s", workdir, "\n".join(changes)
            )
        return
    for name in storage.list_names(workdir):
        if name in RESERVED_NAMES:
            raise SpotError(
                f"{workdir} holds a {name} but no {_IDENTITY_FILE}, so it is not this run's. "
                "Give another --workdir."
            )
    _write_identity(workdir, run)


def _write_identity(workdir: Location, run: dict[str, Any]) -> None:
    write_json(workdir / _IDENTITY_FILE, run | {"format": _WORKDIR_FORMAT})


def _read_identity(workdir: Location) -> dict[str, Any] | None:
    """The stored identity, upgraded to the current config keys. `format` is the file's."""
    try:
        stored = read_json(path := workdir / _IDENTITY_FILE)
    except FileNotFoundError, NotADirectoryError:
        return None
    if stored.get("format") not in range(1, _WORKDIR_FORMAT + 1):
        raise SpotError(
            f"{path} has format {stored.get('format')}, but this release reads formats up to "
            f"{_WORKDIR_FORMAT}. Upgrade, or give another --workdir."
        )
    if missing := {"config", "files", "started_on"} - stored.keys():
        raise SpotError(
            f"{path} is damaged: it lacks {', '.join(sorted(missing))}. Give another --workdir."
        )
    if stored["format"] == _WORKDIR_FORMAT or not stored["config"]:  # A sweep's stages have none.
        return stored
    try:
        config = upgrade_settings(stored["config"]) if stored["format"] < 3 else stored["config"]
        return {"begun_in_format": stored["format"]} | stored | {"config": config}
    except (AttributeError, KeyError, TypeError) as error:
        raise SpotError(f"{path} is damaged: {error!r}. Give another --workdir.") from error


def _migrate_workdir(workdir: Location, stored: dict[str, Any]) -> None:
    archive_directory = workdir / ARCHIVE / f"format-{stored['format']}"
    storage.write_bytes(archive_directory / _IDENTITY_FILE, (workdir / _IDENTITY_FILE).read_bytes())
    stages = migration.archive_stages(workdir, archive_directory, stored["format"])
    _write_identity(workdir, stored)
    if stages:
        log.warning(
            "Warning: an earlier release began this run. Its stages %s are computed again, and "
            "their checkpoints are now in %s.",
            ", ".join(stages),
            archive_directory,
        )


def _check_same_run(workdir: Location, stored: dict[str, Any], run: dict[str, Any]) -> None:
    if differences := _list_run_differences(stored, run):
        raise _create_mismatch_error(workdir, differences)


def _create_mismatch_error(workdir: Location, differences: list[str]) -> SpotError:
    details = "\n".join(differences)
    return SpotError(f"{workdir} belongs to another run:\n{details}\nGive another --workdir.")


def _list_run_differences(stored: dict[str, Any], run: dict[str, Any]) -> list[str]:
    differences = _list_differences(stored["config"], run["config"])
    differences += _list_differences({"data": stored.get("cut", {})}, {"data": run.get("cut", {})})
    return differences + [
        f"  data: {_format_label(old)} there, {_format_label(new)} here"
        for old, new in zip_longest(stored["files"], run["files"])
        if not (old and new) or old["sha256"] != new["sha256"]
    ]


def _list_machine_differences(stored: dict[str, Any], run: dict[str, Any]) -> list[str]:
    stored_machine, current_machine = (
        machine | {"devices": devices.format_devices(machine.get("devices", []))}
        for machine in (stored["started_on"], run["started_on"])
    )
    return _list_differences(stored_machine, current_machine)


def _list_differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    stored_values, current_values = dict(flatten(stored)), dict(flatten(current))
    return [
        f"  {key}: {stored_values.get(key, 'unset')} there, {current_values.get(key, 'unset')} here"
        for key in sorted(stored_values.keys() | current_values.keys())
        if stored_values.get(key) != current_values.get(key)
    ]


def _format_label(file: dict[str, Any] | None) -> str:
    return f"{file['name']} (SHA-256 {file['sha256'][:12]})" if file else "no such file"
