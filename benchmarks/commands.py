"""Times the commands as a user runs them, each in a new process without a compilation cache."""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from harness import (
    NO_COMPILATION_CACHE,
    SPOT,
    CheckParser,
    call_in_subprocess,
    create_temporary_directory,
    print_metrics,
    time_process,
)

SIZE_NAMES = ("small", "large")
TEXT = "wake me up at seven tomorrow morning"
PYTHON_API_SCRIPT = """
import sys
from spot_jax.config import load_config, override
from spot_jax.job import train_and_evaluate
name, workdir, *overrides = (arg.removeprefix("--config.") for arg in sys.argv[1:])
config = load_config(name)
for setting in overrides:
    override(config, *setting.split("=", 1))
train_and_evaluate(config, workdir)
"""
PRELUDE = """
from pathlib import Path
import numpy as np
def load_arrays(name):
    file = np.load(f"{name}.npz")
    return file["features"], file["labels"]
def build_config(name="custom"):
    from spot_jax.config import load_config
    config = load_config(name)
    config.data.dir = "." if name == "custom" else "CUB"
    return config
"""
IMPORT_ESTIMATOR = "from spot_jax import ZeroShotClassifier as Z; "
FIT = IMPORT_ESTIMATOR + "Z({}).fit(*load_arrays('features'), load_arrays('classes')[0], {})"
LOAD = IMPORT_ESTIMATOR + "model = Z.load('run/model'); "
ENCODE = (
    "from spot_jax.data.table import read_table; from spot_jax.extract import encode; "
    "encode(read_table(Path('{}/features.parquet')).encoder, [Path('{}')])"
)
DATA, PREDICT = "--config=custom --config.data.dir=.", "predict run/model test.npz --out=out.csv"
# Step name -> (command, equivalent Python code). Its `--workdir=` or `--out=` is deleted first.
STEPS = {
    "describe": (f"describe {DATA}", None),
    "train": (f"train {DATA} --workdir=run", FIT.format("", "")),
    "finished": (
        f"train {DATA} --workdir run",
        "from spot_jax.job import train_and_evaluate; train_and_evaluate(build_config(), 'run')",
    ),
    "spot": (
        f"train {DATA} --config.generator.name=wgan+gaussian --workdir=spot",
        FIT.format("'wgan+gaussian'", ""),
    ),
    "side": (
        f"train {DATA} --config.data.unlabelled=extra.npz --config.data.candidates=written.npz "
        "--config.data.examples=few.npz --workdir=side",
        FIT.format(
            "",
            "unlabelled=load_arrays('extra')[0], candidates=load_arrays('written'), "
            "examples=load_arrays('few')",
        ),
    ),
    "predict": (
        f"{PREDICT} --reject=0.05",
        LOAD + "model.predict(load_arrays('test')[0], reject=0.05)",
    ),
    "add": (
        f"{PREDICT} --add-classes=more.npz",
        LOAD + "x, y = load_arrays('more'); "
        "model.add_classes(dict(zip(y, x))).predict(load_arrays('test')[0])",
    ),
    "adapt": (
        f"{PREDICT} --unlabelled=extra.npz",
        LOAD + "model.adapt(unlabelled=load_arrays('extra')[0]).predict(load_arrays('test')[0])",
    ),
    "select": (
        "select run/model written.npz --out=out.csv",
        LOAD + "model.select(*load_arrays('written'))",
    ),
    "export": ("export run/model --out=model.onnx", None),
    "sweep": (
        f"sweep {DATA} --over=selector.clip=0.1,0.15,0.2,0.3 --workdir=sweep",
        "from spot_jax.sweep import grid, sweep; import tempfile; "
        "directory = tempfile.TemporaryDirectory(); "
        "sweep(build_config(), grid({'selector.clip': [0.1, 0.15, 0.2, 0.3]}), directory.name)",
    ),
    "reproduce": (
        "reproduce 2 --data=cub --generators=gaussian --seeds=0 --config.data.dir=CUB "
        "--workdir=table",
        None,
    ),
    "report": (
        "report run spot sweep --overwrite --out=page.html",
        "import json; from spot_jax.report.files import write_comparison; "
        "runs = [*Path().glob('*/results.json'), *Path('sweep').rglob('results.json')]; "
        "write_comparison(Path(), {str(p): json.loads(p.read_text()) for p in runs})",
    ),
    "texts": ("extract --texts=texts.csv --out=of_texts", ENCODE.format("of_texts", "texts.csv")),
    "pictures": (
        "extract --images=pictures --out=of_pictures",
        ENCODE.format("of_pictures", "pictures"),
    ),
    "doctor": ("doctor", None),
}


def time_steps(options: argparse.Namespace) -> None:
    """Every command beside the Python call that does the same, on simulated tasks.

    `texts` and `pictures` need `spot extract`'s default models in the hub's cache. A step may need
    the outputs of earlier ones, which --directory keeps between calls.
    """
    with create_temporary_directory() as temporary_directory:
        for size in options.sizes:
            if not (directory := (options.directory or temporary_directory) / size).exists():
                directory.mkdir(parents=True)
                call_in_subprocess(write_inputs, "write_command_inputs", directory, size)
            print(f"{size:10}{'command':>17}{'Python':>17}")
            for name in options.only:
                print(f"{name:10}{time_step(name, directory)}", flush=True)


def time_training(options: argparse.Namespace) -> None:
    """Whole runs, with each stage's seconds, the peak memory and every arm's scores."""
    for name in options.configs:
        time_run(name, options.overrides, options.python)


def time_many_classes(options: argparse.Namespace) -> None:
    """Whole runs on simulated tasks with many classes, beside ridge regression's accuracy.

    A seen class has 50 rows of 512 features.
    """
    for size in options.sizes:
        with create_temporary_directory() as directory:
            class_counts = map(int, size.split("+"))
            ridge_zsl = call_in_subprocess(write_inputs, "write_task", directory, *class_counts)
            print_metrics(f"{size} classes", {"ridge's ZSL in its better direction": ridge_zsl})
            time_run("custom", [f"--config.data.dir={directory}", *options.overrides])


def time_prediction(options: argparse.Namespace) -> None:
    """`spot predict` on random rows in each file format, from the page cache."""
    for suffix in options.formats:
        with create_temporary_directory() as directory:
            path = directory / f"rows.{suffix}"
            call_in_subprocess(write_inputs, "write_random_rows", path, options.model, options.rows)
            command = [*SPOT, "predict", options.model, path, "--out", directory / "out.csv"]
            seconds, peak_gb, _ = time_process(command, NO_COMPILATION_CACHE)
            print_metrics(
                suffix, {"file MB": path.stat().st_size / 1e6, "s": seconds, "GB": peak_gb}
            )


def check_startup(options: argparse.Namespace) -> None:
    """`--help` must exit within 0.5 s, and an invalid config within 3 s."""
    train, slow_commands = [*SPOT, "train", f"--config={options.config}", *options.overrides], []
    for name, command, expected_status, max_seconds in (
        ("spot --help", [*SPOT, "--help"], 0, 0.5),
        ("spot train --help", [*SPOT, "train", "--help"], 0, 0.5),
        ("a mistyped key", [*train, "--config.selector.clipp=0.1"], 1, 3),
        ("a value out of range", [*train, "--config.selector.clip=-1"], 1, 3),
    ):
        start_cpu_seconds = sum(os.times()[2:4])
        seconds = time_process(command, expected_status=expected_status).seconds
        print_metrics(name, {"s": seconds, "CPU s": sum(os.times()[2:4]) - start_cpu_seconds})
        if seconds > max_seconds:
            slow_commands.append(f"{name} (limit {max_seconds} s)")
    if slow_commands:
        sys.exit(f"Too slow: {', '.join(slow_commands)}.")


def time_one_text(options: argparse.Namespace) -> None:
    """One text through a loaded model, beside the bare ONNX session on pre-tokenised input.

    `model` must have been trained on the output of `spot extract --texts=`. Both run in this
    process, and alternate every 50 calls.
    """
    import onnxruntime

    from spot_jax import ZeroShotClassifier
    from spot_jax.extract import rebuild_encoder
    from spot_jax.extract.base import ModelSource

    model = ZeroShotClassifier.load(options.model)
    record = model.model_.card.encoders["features"]
    path = ModelSource(record["model"], "text", False).file("onnx/model.onnx", "model.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    token_ids = np.array([rebuild_encoder(record).prepare(TEXT)])
    all_inputs = {
        "input_ids": token_ids,
        "attention_mask": 0 * token_ids + 1,
        "token_type_ids": 0 * token_ids,
    }
    inputs = {
        model_input.name: all_inputs[model_input.name] for model_input in session.get_inputs()
    }
    calls = (lambda: model.predict([TEXT]), lambda: session.run(None, inputs))
    seconds = [], []
    for _ in range(10):
        for call, durations in zip(calls, seconds, strict=True):
            time.sleep(0.1)  # Until the other session's threads have stopped spinning.
            for _ in range(50):
                start_time = time.perf_counter()
                call()
                durations.append(time.perf_counter() - start_time)
    model_ms, session_ms = 1e3 * np.median(seconds, axis=1)
    print_metrics(
        "one text", {"ms": model_ms, "bare session ms": session_ms, "ratio": model_ms / session_ms}
    )


def write_inputs(function_name: str, *arguments: object) -> object:
    """Calls a function of `simulated_data`, whose imports would raise this process's memory."""
    import simulated_data

    return getattr(simulated_data, function_name)(*arguments)


def time_step(name: str, directory: Path) -> str:
    arguments, code = STEPS[name][0].split(), STEPS[name][1]
    for argument in arguments:
        option, _, output = argument.partition("=")
        if output and option in ("--workdir", "--out"):
            shutil.rmtree(directory / output, ignore_errors=True)
            (directory / output).unlink(missing_ok=True)
    commands = [[*SPOT, *arguments], *([[sys.executable, "-c", PRELUDE + code]] if code else [])]
    measurements = (time_process(command, NO_COMPILATION_CACHE, directory) for command in commands)
    return "".join(f"{seconds:7.1f} s {peak_gb:4.1f} GB" for seconds, peak_gb, _ in measurements)


def time_run(name: str, overrides: list[str], use_python_api: bool = False) -> None:
    with create_temporary_directory() as workdir:
        command = [*SPOT, "train", f"--config={name}", f"--workdir={workdir}"]
        if use_python_api:
            command = [sys.executable, "-c", PYTHON_API_SCRIPT, name, workdir]
        seconds, peak_gb, _ = time_process([*command, *overrides], NO_COMPILATION_CACHE)
        results = json.loads((workdir / "results.json").read_text())
    print_metrics(name, {"s": seconds, "GB": peak_gb})
    print_metrics("  seconds by stage", results["seconds"])
    for arm, scores in results["arms"].items():
        print_metrics(f"  {arm}", {key: scores[key] for key in ("zsl", "h", "h_uncalibrated")})


def main() -> None:
    parser = CheckParser(__doc__)
    steps = parser.add_check("all", time_steps)
    steps.add_argument("--sizes", nargs="+", choices=SIZE_NAMES, default=SIZE_NAMES)
    steps.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    steps.add_argument("--directory", type=Path)
    train = parser.add_check("train", time_training, has_overrides=True)
    train.add_argument("configs", nargs="+")
    train.add_argument("--python", action="store_true", help="call train_and_evaluate instead")
    classes = parser.add_check("classes", time_many_classes, has_overrides=True)
    classes.add_argument("sizes", nargs="+", metavar="SEEN+UNSEEN", help="the class counts")
    predict = parser.add_check("predict", time_prediction)
    predict.add_argument("model", type=Path)
    predict.add_argument("--formats", nargs="+", default=["npy", "parquet", "csv"])
    predict.add_argument("--rows", type=int, default=100_000)
    startup = parser.add_check("startup", check_startup, has_overrides=True)
    startup.add_argument("--config", default="demo")
    text = parser.add_check("text", time_one_text)
    text.add_argument("model", type=Path)
    parser.run_check()


if __name__ == "__main__":
    main()
