"""Makes `format-1.tar.xz`, with the code that wrote workdirs of format 1.

  mkdir old && git archive 2f401ad | tar -x -C old
  PYTHONPATH=old:old/tests python tests/stored/make.py

The archive holds the data, and for each recipe a finished workdir and copies of it as a kill would
have left it. `defaults.json` has the run.json of each bundled config, recipe and generator.
"""

import contextlib
import io
import itertools
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import toy

from spot_jax.config import load_config, resolve
from spot_jax.data.sources import load_dataset
from spot_jax.job import train_and_evaluate
from spot_jax.runtime import runner, workdir
from spot_jax.runtime.checkpoints import Checkpoints

ARCHIVE = Path(__file__).with_name("format-1.tar.xz").absolute()
MOMENTS = {"generator": "generator/task/adversarial/step-59", "classifier": "classifier/"}


def run(recipe):
    write, advance = Checkpoints._write, runner.advance

    def write_and_copy(self, name, tree):
        write(self, name, tree)
        for moment, part in MOMENTS.items():
            if part in str(self.folder / name) and not Path(recipe, moment).exists():
                shutil.copytree(f"{recipe}/finished", f"{recipe}/{moment}")

    def pause_before_the_last_step(loop, state, key, start, end):
        return advance(loop, state, key, start, min(end, 59) if start < 59 else end)

    Checkpoints._write, runner.advance = write_and_copy, pause_before_the_last_step
    config = toy.config(recipe, data__dir="data", checkpoint_seconds=0)
    config.selector.steps = (
        load_config(f"cub:{recipe}").selector.steps if recipe == "default" else 2
    )
    train_and_evaluate(config, f"{recipe}/finished")
    Checkpoints._write, runner.advance = write, advance


def defaults():
    names = ("awa", "awa2", "cub", "demo", "flo", "sun")
    letters = load_dataset(resolve(load_config("demo")).data, False).files
    for name, recipe, generator in itertools.product(names, ("default", "paper"), ("", "gaussian")):
        config = load_config(f"{name}:{recipe}")
        config.generator.name = generator or config.generator.name
        run = workdir.identity(resolve(config), letters if name == "demo" else (), {})
        yield {"config": f"{name}:{recipe}", "generator": generator, "run": run}


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    variables = toy.variables()
    toy.write(Path("data"), variables | {"features": np.round(16 * variables["features"]) / 16})
    Path("defaults.json").write_text(json.dumps(list(defaults())))
    run("default")
    run("paper")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            # An event file's name ends in that of the host.
            name = path.with_name("events.out.tfevents.0") if "tfevents" in path.name else path
            # Orbax notes the absolute path in a file of which only the presence counts.
            content = b"" if path.name == "commit_success.txt" else path.read_bytes()
            entry = tarfile.TarInfo(str(name))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
