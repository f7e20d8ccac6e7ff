"""Mixtures and plug-in generators."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import toy
from toy_generators import KEY, build_toy_generator, get_toy_task, run_loop, train_toy_generator

from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.core.linear import KernelRidge
from spot_jax.errors import SpotError
from spot_jax.generators import build_generator
from spot_jax.generators.feedback import Feedback
from spot_jax.generators.gaussian import Gaussian
from spot_jax.generators.mixture import Mixture
from spot_jax.runtime.checkpoints import Checkpoints

MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL, re.DOTALL))
UNSEEN = np.arange(toy.NUM_SEEN, toy.NUM_SEEN + toy.NUM_UNSEEN)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code in EXAMPLES.items():
        Path(name).write_text(code)


def resolve_settings(name, config="cub", **overrides):
    arguments = [f"--config.generator.{k}={v}" for k, v in ({"name": name} | overrides).items()]
    return resolve(parse_config(config, arguments)).generator.to_dict()


def build_named_generator(name, **overrides):
    return build_generator(resolve_settings(name, **overrides), "float32")


def make_constant_generator(value):
    return lambda x, y, _: lambda vectors, n, seed: np.full((len(vectors), n, x.shape[1]), value)


def build_host_generator(function, candidates=3):
    return build_generator({"name": function, "candidates": candidates}, "float32")


@pytest.mark.parametrize("file", ["ridge.py", "nearest.py", "anchored.py"])
def test_documented_plugin_learns_and_restores_from_checkpoint(file, example_files, tmp_path):
    arguments = re.search(rf"spot train --config=demo (\S*={file}.*)", MANUAL)[1].split()
    small_settings = ["steps=300", "hidden=32", "noise=4", "learning_rate=0.004", "candidates=32"]
    config = parse_config(
        "demo", arguments + [f"--config.generator.{setting}" for setting in small_settings]
    )
    generator = build_generator(resolve(config).generator.to_dict(), "float32")
    task, (x, y) = get_toy_task("default")
    store = Checkpoints(tmp_path / "stage")
    store.write(generator.fit(KEY, task, lambda _, loop: run_loop(loop)[0]))
    pool = generator.pool(store.read(), KEY, task, UNSEEN)
    assert pool.x.shape == (5, 32, toy.WIDTH)
    distances = np.linalg.norm(x[:, None] - np.mean(pool.x, axis=1)[None], axis=2)
    assert np.mean(UNSEEN[distances.argmin(1)] == y) > 0.7  # Chance is 0.2.
    assert generator.provenance.startswith("your own")


def test_plugin_inherits_parent_settings_and_adds_fields(example_files, monkeypatch):
    monkeypatch.syspath_prepend(".")
    for name in ("anchored.py:Anchored", "anchored:Anchored"):
        actual = resolve_settings(name, "flo:paper", anchor_weight=0)
        assert (actual.pop("name"), actual.pop("anchor_weight")) == (name, 0)
        digest = actual.pop("source_sha256")
        assert actual | {"name": "wgan"} == resolve_settings("wgan", "flo:paper")
    Path("anchored.py").write_text(EXAMPLES["anchored.py"].replace("0.1", "0.5"))
    assert build_named_generator("anchored.py:Anchored").anchor_weight == 0.5
    assert resolve_settings("anchored.py:Anchored")["source_sha256"] != digest


def test_mixture_members_resolve_separately_and_split_pool():
    mixture = resolve_settings(" WGAN + od+ggm", "ucf101:paper", hidden=7)
    assert [mixture[key] for key in ("name", "candidates")] == ["wgan+od+ggm", 600]
    for name, member in zip(("wgan", "od", "ggm"), mixture["members"].values(), strict=True):
        standalone = resolve_settings(name, "ucf101:paper", hidden=7)
        assert member == standalone | {"candidates": 200, "zsl_candidates": None}
    generator = build_generator(mixture, "float32")
    assert generator.gated and not build_named_generator("wgan+ggm").gated
    assert "reconstructed" in generator.provenance and "authors' code" in generator.provenance
    assert [
        member.pool_size for member in build_named_generator("ggm+ggm", candidates=3).members
    ] == [2, 2]


def test_mixture_interleaves_member_candidates():
    members = tuple(build_host_generator(make_constant_generator(value)) for value in (1, 2, 3))
    mixture = Mixture(candidates=7, dtype="float32", members=members)
    task = get_toy_task("default")[0]
    pool = mixture.pool(mixture.fit(KEY, task, None), KEY, task, UNSEEN[:2])
    assert pool.x[:, :, 0].tolist() == [[1, 2, 3, 1, 2, 3, 1]] * 2
    assert not mixture.makes_later_classes and len(mixture.notes(task)) == 1


def test_mixture_reports_candidate_sources_and_antithetic_pairs():
    (gaussian, gaussian_params, _) = train_toy_generator("gaussian")
    (ggm, ggm_params, _) = train_toy_generator("ggm")
    mixture = Mixture(candidates=9, dtype="float32", members=(ggm, gaussian))
    assert mixture.sources.tolist() == [0, 1, 0, 1, 0, 1, 0, 1, 0]
    assert mixture.partners.tolist() == [0, 3, 2, 1, 4, 7, 6, 5, 8]
    assert mixture.replace(candidates=6).partners.tolist() == [0, 3, 2, 1, 4, 5]
    assert gaussian.replace(candidates=3).partners.tolist() == [1, 0, 2]
    task = get_toy_task("default")[0]
    x = mixture.pool({"member-1": ggm_params, "member-2": gaussian_params}, KEY, task, UNSEEN).x
    means = KernelRidge(**gaussian_params["ridge"]).predict(task.class_vectors[UNSEEN])
    midpoints = (x + x[:, mixture.partners]) / 2
    is_mean = np.isclose(midpoints, means[:, None], atol=2e-3).all(axis=(0, 2))
    assert is_mean.tolist() == (mixture.sources == 1).tolist()


def test_gaussian_subclass_pool_uses_overridden_sample():
    class ZeroGaussian(Gaussian):
        def sample(self, params, key, class_vectors):
            return 0 * super().sample(params, key, class_vectors)

    gaussian, params, _ = train_toy_generator("gaussian")
    assert (
        not ZeroGaussian(**vars(gaussian))
        .pool(params, KEY, get_toy_task("default")[0], UNSEEN)
        .x.any()
    )


def test_feedback_rejects_plugin_without_trainable_weights(example_files):
    generator, task = build_named_generator("nearest.py:Nearest"), get_toy_task("default")[0]
    with pytest.raises(SpotError, match="no weights for feedback"):
        Feedback(0.01, 2).loop(generator, generator.fit(KEY, task, None), task)


def test_mixture_sample_preserves_class_order():
    ggm, params, _ = train_toy_generator("ggm")
    noiseless_params = params | {
        "log_variance": params["log_variance"] | {"mean": np.full(toy.WIDTH, -80.0)}
    }
    mixture = Mixture(candidates=4, dtype="float32", members=(ggm, ggm))
    vectors = get_toy_task("default")[0].class_vectors[:5]
    member_params = {"member-1": noiseless_params, "member-2": params}
    differences = jax.jit(mixture.sample)(member_params, KEY, vectors) - jax.jit(ggm.sample)(
        noiseless_params, KEY, vectors
    )
    assert (np.abs(differences).max(axis=1) < 1e-4).tolist() == [True, False, True, False, True]


def test_mixture_members_train_under_distinct_phase_names():
    mixture = Mixture(
        candidates=4,
        dtype="float32",
        members=(build_toy_generator("od"), build_toy_generator("ggm"), build_toy_generator("od")),
    )
    task, phases = get_toy_task("default")[0], []
    mixture.fit(KEY, task, lambda phase, _: phases.append(phase))
    assert phases == ["member-1/adversarial", "member-3/adversarial"]
    assert mixture.num_steps(task) == 2 * build_toy_generator("od").steps


def test_member_refiner_applies_to_all_rows():
    free, params, _ = train_toy_generator("free")
    mixture = Mixture(candidates=4, dtype="float32", members=(build_toy_generator("ggm"), free))
    x = get_toy_task("default")[0].rows.unpadded()[0]
    np.testing.assert_array_equal(mixture.refine({"member-2": params}, x), free.refine(params, x))


def test_function_plugin_gets_copies_and_rejects_new_classes():
    def mutate_inputs(x, y, vectors):
        assert len(x) == len(y) < 400 and len(vectors) == toy.NUM_SEEN
        x[:], vectors[:] = 0, 0
        return lambda vectors, n, seed: np.tile(vectors[:, None, :1], (1, n, x.shape[1]))

    generator, task = build_host_generator(mutate_inputs), get_toy_task("default")[0]
    params = generator.fit(KEY, task, None)
    assert task.rows.x[0].any() and task.class_vectors[0].any()
    pool = generator.pool(params, KEY, task, UNSEEN[::-2])
    np.testing.assert_array_equal(pool.x[:, 0, 0], task.class_vectors[UNSEEN[::-2], 0])
    changed_task = task.replace(class_vectors=-task.class_vectors)
    for other_task, classes in ((task, np.arange(2)), (changed_task, UNSEEN)):
        with pytest.raises(SpotError, match="other classes later"):
            generator.pool(params, KEY, other_task, classes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y, vectors: None, "return a function"),
        (lambda x, y, vectors: 1 / 0, "ZeroDivisionError"),
        (lambda x, y, vectors: lambda *_: x[:2], r"\(2, 16\), not .* \(5, 3, 16\)"),
        (make_constant_generator(np.nan), "NaN"),
    ],
)
def test_invalid_function_plugin_raises_descriptive_error(function, message):
    with pytest.raises(SpotError, match=message):
        build_host_generator(function).fit(KEY, get_toy_task("default")[0], None)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("wgan+gausian", {}, "Did you mean gaussian"),
        ("wgan+", {}, "Choose from"),
        ("+".join(["ggm"] * 17), {}, "may join 16"),
        ("wgan+ggm", {"ridge": -1}, "generator.ridge must be"),
        ("missing.py:fit", {}, "no generator file"),
        ("no_such_module:fit", {}, "ModuleNotFoundError"),
        ("nearest.py:nearest", {}, "Did you mean Nearest"),
        ("nearest.py:jnp", {}, "a class or a function"),
        ("nearest.py:Generator", {}, "must define fit and sample"),
        ("nearest.py:Nearest", {"sharpnes": 1}, "Unknown config key"),
        ("bare.py:Nearest", {}, "a default.*sharpness"),
        ("pooling.py:Nearest", {}, "overrides pool"),
    ],
)
def test_invalid_generator_name_or_setting_raises_descriptive_error(
    name, overrides, message, example_files
):
    Path("bare.py").write_text(EXAMPLES["nearest.py"].replace(" = 3.0", ""))
    Path("pooling.py").write_text(EXAMPLES["nearest.py"] + "\nNearest.pool = Nearest.sample\n")
    with pytest.raises(SpotError, match=message):
        build_named_generator(name, **overrides)
