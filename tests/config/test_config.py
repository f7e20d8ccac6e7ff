import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from spot_jax.config import load_config, override, resolve
from spot_jax.config.resolution import flatten
from spot_jax.errors import SpotError
from spot_jax.method.recipes import build_recipe

ROOT = Path(__file__).parents[2]


def resolve_config(reference, **overrides):
    config = load_config(reference)
    for key, text in overrides.items():
        override(config, key.replace("__", "."), text)
    return resolve(config)


@pytest.mark.parametrize("recipe", ["", ":paper", ":paper_quick"])
@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.py")), ids=lambda p: p.stem)
def test_every_config_builds_by_path_and_by_name(path, recipe):
    config = resolve_config(f"{path}{recipe}")
    assert config == resolve_config(f"{path.stem.upper()}{recipe}")
    assert config.name == path.stem
    assert build_recipe(config, "float32").generator.pool_size == config.generator.candidates


def test_selector_is_enabled_by_trained_generator_or_selector_override():
    def has_selector(reference, **overrides):
        return build_recipe(resolve_config(reference, **overrides), "float32").selector is not None

    assert (
        has_selector("awa")
        and has_selector("custom", generator__name="wgan")
        and has_selector("custom:paper")
    )
    assert has_selector("custom", selector__clip="0.15")  # Equal to the default.
    assert not has_selector("custom") and not has_selector("awa", generator__name="gaussian+ggm")
    assert not has_selector("awa", selector__name="none", selector__clip="0.1")


def test_pool_limit_applies_only_to_default_pool_size():
    def build_sized_generator(num_unseen, **overrides):
        return build_recipe(resolve_config("cub", **overrides), "float32", num_unseen).generator

    assert [
        build_sized_generator(count).pool_size for count in (50, 512, 2000, 20_000, 99_000)
    ] == [
        512,
        512,
        128,
        8,
        8,
    ]
    assert [member.pool_size for member in build_sized_generator(2000).members] == [64, 64]
    assert build_sized_generator(2000, generator__candidates="512").pool_size == 512


def test_overrides_apply_over_recipe_and_dataset_defaults():
    flo = resolve_config("flo:paper", generator__learning_rate="3e-4").generator
    assert (flo.hidden, flo.candidates, flo.epochs, flo.learning_rate) == (4096, 1200, 80, 3e-4)
    gaussian = resolve_config("flo", generator__name=" Gaussian", generator__steps="5").generator
    assert set(gaussian) == {"name", "candidates", "shrinkage", "residual_weight"}
    assert (
        resolve_config("flo", generator__name="wgan", generator__epochs="3").generator.steps is None
    )
    assert resolve_config("flo:paper", generator__rectified="False").generator.rectified is False


def test_data_directory_defaults_to_environment_variable(monkeypatch):
    monkeypatch.setenv("SPOT_DATA_DIR", "somewhere")
    assert Path(resolve_config("awa").data.dir) == Path("somewhere/AWA1")
    assert resolve_config("awa", data__dir="mine").data.dir == "mine"


@pytest.mark.parametrize(
    ("reference", "overrides", "message"),
    [
        ("cub", {"selector__budgett": "3"}, "Did you mean selector.budget"),
        ("cub", {"generator__name": "wgann"}, "Did you mean wgan"),
        ("cub", {"generator__name": "x"}, "Choose from: bidir_gan, "),
        ("cub", {"selector__budget": "0"}, "selector.budget must be above 0"),
        ("cub", {"selector__steps": "1.5"}, "must be a whole number"),
        ("cub", {"selector__clip": "nan"}, "selector.clip must be"),
        ("cub", {"seed": "-1"}, "seed must be 0 or more"),
        ("cub", {"generator__candidates": "1000000"}, "from 2 to 10000"),
        ("cub", {"selector__heads": "5"}, "a multiple of selector.heads"),
        ("cub", {"selector__reward": "seen_acuracy"}, "Did you mean seen_accuracy"),
        ("cub", {"selector__name": "nowhere.py:Mine"}, "no selector.name file"),
        ("cub", {"recipe": "paper"}, "--config=FILE:paper"),
        ("cub:papr", {}, "Did you mean paper"),
        ("cubb", {}, "Did you mean cub"),
        ("nowhere/cub.py", {}, "no config file"),
    ],
)
def test_invalid_setting_raises_descriptive_error(reference, overrides, message):
    with pytest.raises(SpotError, match=message):
        resolve_config(reference, **overrides)


def test_unknown_key_set_in_python_is_rejected():
    config = load_config("cub")
    config.selector.step = 3
    with pytest.raises(SpotError, match=r"Did you mean selector\.steps"):
        resolve(config)


def test_config_and_report_modules_do_not_import_jax():
    code = "import sys, spot_jax.cli, spot_jax.report.files, spot_jax.config as c; "
    code += "c.resolve(c.load_config('cub'))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'jax' not in sys.modules"], check=True)


def test_job_does_not_import_torch_or_tensorflow(tmp_path):
    """Importing PyTorch, where installed, would cost seconds and 0.5 GB of memory."""
    for name in ("torch", "tensorflow"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import spot_jax.job"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_config_key_is_documented():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    documented = set(re.findall(r"`([\w.]+)`", manual))
    documented |= {f"generator.{key}" for key in documented}
    for name in ("cub", "ucf101", "custom"):
        assert dict(flatten(load_config(name).to_dict())).keys() - documented == set()


def test_settings_page_is_up_to_date():
    expected = runpy.run_path(str(ROOT / "docs/settings.py"))["render_page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == expected
