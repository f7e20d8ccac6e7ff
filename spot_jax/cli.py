"""The command line: dispatches a command, and maps its errors to a message and an exit status."""

import argparse
import importlib
import io
import logging
import os
import shlex
import signal
import sys
from collections.abc import Sequence

import spot_jax
from spot_jax import environment
from spot_jax.errors import (
    Interrupted,
    MissingFilesError,
    SpotError,
    is_out_of_memory,
    is_retriable,
)

COMMANDS = {
    "train": "train a generator, the selector and the classifiers",
    "describe": "show what a data set holds, and what is wrong with it",
    "predict": "classify new rows, images or texts with a run's model",
    "extract": "turn images, clips or texts into vectors",
    "export": "write a model as one ONNX file",
    "select": "score and select candidates that another generator made",
    "sweep": "run a grid or a random search over settings",
    "report": "compare runs on one page",
    "reproduce": "run one of the paper's tables, and print it beside the published figures",
    "doctor": "check a machine or a pod",
}
_RETRIABLE_STATUS = 75  # EX_TEMPFAIL: a scheduler should restart the job.


def main(arguments: Sequence[str] | None = None) -> int:
    """`spot COMMAND ...`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        "spot", description="Zero-shot learning with generated and selected features."
    )
    parser.add_argument("--version", action="version", version=f"spot_jax {spot_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    return run_command(command, f"spot {command}", arguments[1:])


def run_command(command: str, program: str, arguments: Sequence[str]) -> int:
    """Runs `command` under the name `program`, and returns the exit status."""
    environment.prepare(distributed="--distributed" in arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler, log = logging.StreamHandler(), logging.getLogger("spot_jax")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Libraries give the root logger a handler, which would repeat each line.
    for library in ("absl", "gcsfs"):
        logging.getLogger(library).addFilter(_has_no_traceback)
    previous_handler = signal.signal(signal.SIGINT, _exit_on_signal)
    if os.getpid() == 1:  # A container's first process gets only the signals that it handles.
        signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        importlib.import_module(f"spot_jax.commands.{command}").run(program, arguments)
    except MissingFilesError as error:
        download_command = f"{program} {shlex.join([*arguments, '--download'])}"
        return _report_failure(
            f"Error: {error}\nOr fetch the public archive:\n  {download_command}"
        )
    except Interrupted as error:
        return _report_failure(str(error), 128 + error.signal_number)
    except (SpotError, OSError) as error:
        return _report_failure(f"Error: {error}", _RETRIABLE_STATUS if is_retriable(error) else 1)
    except (MemoryError, RuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_failure(
            f"Error: out of memory; lower the pool's or the networks' size. {error}"
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        log.removeHandler(handler)
    return 0


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Orbax and gcsfs log a failure with its traceback, and then raise the error as well."""
    return not record.exc_info


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    """Exits while no state needs saving. JAX's import would swallow a KeyboardInterrupt."""
    os.write(2, b"Stopped.\n")
    os._exit(128 + signal_number)


def _report_failure(message: str, status: int = 1) -> int:
    print(message, file=sys.stderr)
    return status
