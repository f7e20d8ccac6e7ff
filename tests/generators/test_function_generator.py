"""A generator that is a plain function, tested end to end."""

import pytest
import toy
from toy_generators import NEAREST_CLASS_SOURCE

from spot_jax.job import train_and_evaluate


@pytest.mark.slow
def test_paper_recipe_runs_function_and_workdir_name_omits_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nearest.py").write_text(NEAREST_CLASS_SOURCE)
    config = toy.make_config(
        "paper",
        data__dir=toy.write_benchmark(tmp_path / "data")[0].parent,
        generator__name=f"{tmp_path}/nearest.py:Nearest",
        classifier__epochs=5,
        classifier__learning_rate=0.05,
    )
    results = train_and_evaluate(config)
    assert results["arms"]["all"]["zsl"] > 2 * 100 / toy.NUM_UNSEEN
    (workdir,) = (tmp_path / "runs").iterdir()
    assert workdir.name.startswith("cub-paper-Nearest-") and (workdir / "results.json").exists()
