"""A job: one run's settings on one class split, and where its files go."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from ml_collections import FrozenConfigDict

from spot_jax.config.digest import compute_digest
from spot_jax.core.stages import Scope
from spot_jax.data.dataset import Dataset
from spot_jax.data.sources import NamedSplit
from spot_jax.data.splits.episodes import describe_class_shortage
from spot_jax.errors import SpotError
from spot_jax.method.limits import check_size, estimate_run_bytes
from spot_jax.method.recipes import Recipe, build_recipe
from spot_jax.method.side import check_side_information
from spot_jax.runtime import devices, layout
from spot_jax.runtime.storage import Location

_KEYS_IGNORED_BY_EPISODES = (
    "selector",
    "classifier",
    "generator",
    "feedback",
    "pool_limit",
    "precision",
)


class Requirements(NamedTuple):
    """A job's parts, and an estimate of the bytes that its arrays take."""

    recipe: Recipe
    byte_count: float


@dataclass(frozen=True, eq=False)
class Job:
    """A run to finish in `workdir`.

    Attributes:
      identity: what `runtime.workdir.build_identity` gives for the run.
      load_dataset: gives the data, which is not held here because class splits each copy the rows.
      shared_directory: holds the stages that several jobs share; None keeps them in `workdir`.
      outputs: which of the model and the report it leaves beside its results and curves.
      label: names it among several jobs.
    """

    settings: FrozenConfigDict
    identity: dict[str, Any]
    load_dataset: Callable[[], Dataset]
    workdir: Location
    shared_directory: Location | None = None
    outputs: tuple[str, ...] = (layout.MODEL, layout.PAGE)
    label: str = ""

    @cached_property
    def requirements(self) -> Requirements:
        dataset = self.load_dataset()
        recipe = build_checked_recipe(self.settings, dataset)
        has_side = dataset.side.protocol != "inductive"
        return Requirements(recipe, estimate_run_bytes(self.settings, dataset.task, has_side))

    @cached_property
    def keys(self) -> dict[Scope, str]:
        """Jobs with the same key for a scope have the same results in its stages."""
        config, recipe = self.identity["config"], self.requirements.recipe
        data = [file["sha256"] for file in self.identity["files"]], self.identity.get("cut")

        def compute_key(*ignored: str) -> str:
            return compute_digest([data, config | dict.fromkeys(ignored)])

        episodes, classifier = compute_key(*_KEYS_IGNORED_BY_EPISODES), compute_key("selector")
        embedding = compute_digest([episodes, config["classifier"], config["precision"]])
        added_controls = [name for name in recipe.controls if name in recipe.baselines]
        has_no_selector = recipe.selector is None
        controls = classifier, recipe.counts, recipe.rank_depth, has_no_selector, *added_controls
        return {
            Scope.DATASET: compute_digest(data),
            Scope.EPISODES: episodes,
            Scope.GENERATOR: compute_key("selector", "classifier"),
            Scope.EMBEDDING: classifier if recipe.generator.has_refiner else embedding,
            Scope.CLASSIFIER: classifier,
            Scope.CONTROLS: compute_digest(controls),
            Scope.RUN: compute_key(),
        }

    def get_stage_directory(self, scope: Scope) -> Location | None:
        """Where the scope's stages are persisted; None if they are kept only in memory."""
        if scope in (Scope.DATASET, Scope.EPISODES, Scope.EMBEDDING):
            return None
        if scope is Scope.RUN or self.shared_directory is None:
            return self.workdir
        return self.shared_directory / self.keys[scope]


@cache
def describe_machine(precision: str) -> dict[str, Any]:
    """The versions, the devices and the dtype of large products, as results record them."""
    return {
        "versions": devices.get_versions(),
        "devices": devices.describe_devices(),
        "dtype": devices.select_matmul_dtype(precision),
    }


def build_checked_recipe(settings: FrozenConfigDict, dataset: Dataset) -> Recipe:
    """The run's recipe. Raises `SpotError` if its parts are incompatible or the data too large."""
    check_size(settings, dataset.task)
    dtype = describe_machine(settings.precision)["dtype"]
    recipe = build_recipe(settings, dtype, dataset.task.num_unseen)
    if recipe.unseen_share is not None and (reason := describe_class_shortage(dataset.task)):
        raise SpotError(f"classifier.unseen_share needs validation. {reason}")
    check_side_information(recipe.classifier, dataset.side)
    return recipe


def select_split(settings: FrozenConfigDict, split: NamedSplit) -> FrozenConfigDict:
    """`settings` with `data.splits` restricted to `split`."""
    values = settings.to_dict()
    values["data"]["splits"] = split.reference
    return FrozenConfigDict(values)
