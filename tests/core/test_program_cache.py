"""The cache of compiled programs by call signature."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from spot_jax.core import program_cache, stacks
from spot_jax.core.mapping import map_runs
from spot_jax.environment import compilation_cache

MIN_COMPILE_SECONDS = "jax_persistent_cache_min_compile_time_secs"
TRACES = []
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


def raise_to_power(x, *, exponent):
    TRACES.append(exponent)
    return {"power": x**exponent}


@pytest.fixture
def count_traces(monkeypatch, tmp_path):
    """Runs a call as a new process would, checks its result, and returns how often it is traced."""
    monkeypatch.setattr(compilation_cache, "_program_directory", tmp_path)
    min_seconds = jax.config.values[MIN_COMPILE_SECONDS]
    jax.config.update(MIN_COMPILE_SECONDS, 1e9)  # JAX's own cache stores nothing.

    def run_call(x=ROWS, exponent=2, function=raise_to_power):
        stacks._get_programs.cache_clear()
        program_cache._describe_installation.cache_clear()
        TRACES.clear()
        (result,) = map_runs([partial(function, x, exponent=exponent)])
        np.testing.assert_array_equal(result["power"], x**exponent)
        return len(TRACES)

    yield run_call
    jax.config.update(MIN_COMPILE_SECONDS, min_seconds)


def test_program_is_traced_again_only_for_a_new_key(count_traces, monkeypatch):
    assert [count_traces(), count_traces(), count_traces(ROWS + 1)] == [1, 0, 0]
    assert [count_traces(exponent=3), count_traces(ROWS.T), count_traces(np.int32(ROWS))] == [1] * 3
    monkeypatch.setenv("JAX_ANY_SETTING", "1")
    assert [count_traces(), count_traces()] == [1, 0]


def test_edited_source_invalidates_programs(count_traces, monkeypatch, tmp_path):
    source = tmp_path / "package/core/program_cache.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(program_cache, "__file__", str(source))
    for content, expected in ("x = 1", 1), ("x = 1", 0), ("x = 2", 1):
        source.write_text(content)
        os.utime(source, (0, 0))
        assert count_traces() == expected
    source.touch()  # An edit after the start may not be the code that was imported.
    assert [count_traces(), count_traces()] == [1, 1]


def test_truncated_entry_is_replaced(count_traces, tmp_path):
    count_traces()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [count_traces(), count_traces()] == [1, 0]


def test_program_from_jax_cache_is_not_stored(count_traces, tmp_path):
    """Its entry would load, and then fail in every later run."""
    jax.config.update(MIN_COMPILE_SECONDS, 0)
    count_traces(exponent=5)
    next(tmp_path.iterdir()).unlink()
    assert [count_traces(exponent=5), count_traces(exponent=5)] == [1, 1]


def test_closure_is_not_cached(count_traces, tmp_path):
    assert count_traces(function=lambda x, exponent: raise_to_power(x, exponent=exponent)) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config_import", "overrides", "variables", "expected"),
    [
        ("", [], {}, True),
        ("import jax", [], {}, False),
        ("", ["--config.selector.tokens=numpy:abs"], {}, False),
        ("", [], {"JAX_COMPILATION_CACHE_DIR": "shared"}, False),
    ],
)
def test_cache_is_enabled_only_without_user_code_or_directory(
    tmp_path, config_import, overrides, variables, expected
):
    bundled_config = Path(__file__).parents[2] / "configs/cub.py"
    (tmp_path / "config.py").write_text(bundled_config.read_text() + config_import)
    program = (
        "from spot_jax import environment; environment.prepare();"
        "from spot_jax.commands.options import parse_config;"
        f"parse_config('config.py', {overrides});"
        "print(environment.compilation_cache.get_program_directory() is not None)"
    )
    inherited = {key: x for key, x in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    env = inherited | {"XDG_CACHE_HOME": str(tmp_path)} | variables
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env)
    assert output.decode().strip() == str(expected)
