"""FFG (Hong et al., 2023, "Fine-Grained Feature Generation for Generalized Zero-Shot ...")."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.tree_util import Partial

from spot_jax.core.dense import NEGATIVE_SLOPE, Network, inner
from spot_jax.core.linear import (
    KernelRidge,
    fit_kernel_ridge,
    normalize_rows,
    normalize_rows_smoothly,
)
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array, Key, Loop, Metrics, Params, Task
from spot_jax.generators.base import RECONSTRUCTED
from spot_jax.generators.clusters import fit_kmeans
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import safe_norm
from spot_jax.generators.wgan import Wgan

_LEVELS = ("event", "action")
_CLASSES_PER_EVENT = 5
_TEMPERATURE = 0.1


class Linear(Network):
    """The content branch, the map from all levels to features, and the projection heads."""

    @nn.compact
    def __call__(self, *parts: Array) -> jax.Array:
        return self.apply_output_layer(jnp.hstack(parts))


class Motion(Network):
    """Maps noise and a description to the event and action levels."""

    @nn.compact
    def __call__(self, noise: Array, descriptions: Array) -> list[jax.Array]:
        event = self.apply_hidden_layer(jnp.hstack([noise, descriptions]))
        return [event, nn.leaky_relu(self.apply_output_layer(event), NEGATIVE_SLOPE)]


class Ffg(Wgan):
    """f-CLSWGAN that makes content from a class's name a, and motion from its description b.

    Motion has two levels. Each must agree with the real rows of its own event (a cluster of
    descriptions) or action (the class), and disagree with the others. Inside the loop, a class's
    vector is [a, b].
    """

    provenance = RECONSTRUCTED

    consistency_weight: float

    def notes(self, task: Task) -> list[str]:
        if task.descriptions is not None:
            return []
        return ["The data has no class descriptions, so ffg used the class vectors in their place."]

    def fit_helpers(self, key: Key, task: Task) -> Params:
        helpers, seen = super().fit_helpers(key, task), slice(task.num_seen)
        names = descriptions = np.asarray(task.class_vectors)[seen]
        if task.descriptions is not None:
            descriptions = normalize_rows(np.asarray(task.descriptions, np.float64)[seen])
            ridge = fit_kernel_ridge(names, descriptions)[0]._asdict()
            helpers["describer"] = jax.tree.map(lambda part: np.asarray(part, np.float32), ridge)
        events = fit_kmeans(descriptions, math.ceil(task.num_seen / _CLASSES_PER_EVENT))
        return helpers | {"events": events}

    def loop(self, task: Task, helpers: Params) -> Loop:
        (joined,) = map_runs([partial(_join_descriptions, helpers, _append_raw_descriptions(task))])
        descriptions = joined[:, task.class_vectors.shape[1] :]
        return super().loop(task.replace(class_vectors=joined, descriptions=descriptions), helpers)

    def roles(self) -> Roles:
        return Roles(with_generator=("heads",), kept=("describer",))

    def init_decoder(self, key: Key, task: Task) -> Params:
        assert task.descriptions is not None
        content_key, motion_key, output_key = jax.random.split(key, 3)
        (x, vectors), hidden = get_example_inputs(task), self.scale_width(2)
        name_width = vectors.shape[1] - task.descriptions.shape[1]
        width, sizes = self.noise_width(vectors.shape[1]), (self.dtype, hidden, hidden)
        content_noise, motion_noise = jnp.split(jnp.zeros((1, width)), [width // 2], axis=1)
        merge = Linear(self.dtype, outputs=x.shape[1])
        return {
            "content": Linear(*sizes).create(content_key, content_noise, vectors[:, :name_width]),
            "motion": Motion(*sizes).create(motion_key, motion_noise, vectors[:, name_width:]),
            "output": merge.create(output_key, jnp.zeros((1, 3 * hidden))),
        }

    def own_networks(self, key: Key, task: Task) -> Params:
        real_key, *keys = jax.random.split(key, 3)
        size, hidden = max(self.scale_width(16), 8), jnp.zeros((1, self.scale_width(2)))
        heads = {
            level: Linear(self.dtype, outputs=size).create(level_key, hidden)
            for level, level_key in zip(_LEVELS, keys, strict=True)
        }
        real = Linear(self.dtype, outputs=2 * size).create(real_key, get_example_inputs(task)[0])
        return {"heads": heads | {"real": real}}

    def compute_levels(self, params: Params, noise: Array, vectors: Array) -> list[jax.Array]:
        """Returns the content, event and action layers, for noise [z, z'] and vectors [a, b]."""
        half, name_width = noise.shape[1] // 2, _get_name_width(params, vectors.shape[1] // 2)
        decoder = params["decoder"]
        content = Linear(self.dtype).run(
            decoder["content"], noise[:, :half], vectors[:, :name_width]
        )
        motion = Motion(self.dtype).run(decoder["motion"], noise[:, half:], vectors[:, name_width:])
        return [nn.leaky_relu(content, NEGATIVE_SLOPE), *motion]

    def decode(self, params: Params, noise: Array, vectors: Array) -> jax.Array:
        return self._merge_levels(params, self.compute_levels(params, noise, vectors))

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        """Takes class vectors [N, A], or those followed by raw descriptions [N, A + B]."""
        return super().sample(params, key, _join_descriptions(params, class_vectors))

    def build_sampler(self, params: Params, key: Key, task: Task, classes: np.ndarray) -> Partial:
        if "describer" in params:
            task = task.replace(class_vectors=_append_raw_descriptions(task))
        return super().build_sampler(params, key, task, classes)

    def fakes(self, params: Params, key: Key, batch: Batch) -> jax.Array:
        return super().sample(params, key, batch.vectors)

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        levels = self.compute_levels(params, *self.sample_inputs(params, key, batch.vectors))
        losses = self.fake_losses(params, self.activate(self._merge_levels(params, levels)), batch)
        reals = jnp.split(Linear(self.dtype).run(params["heads"]["real"], batch.x), 2, axis=1)
        labels = (params["events"][batch.y], batch.y)
        for level, hidden, real, y in zip(_LEVELS, levels[1:], reals, labels, strict=True):
            fake = Linear(self.dtype).run(params["heads"][level], hidden)
            loss = consistency_loss(fake, real, y, y)
            losses[f"{level}_loss"] = self.consistency_weight * loss
        return losses

    def _merge_levels(self, params: Params, levels: list[jax.Array]) -> jax.Array:
        return Linear(self.dtype).run(params["decoder"]["output"], *levels)


def consistency_loss(fake: Array, real: Array, fake_y: Array, real_y: Array) -> jax.Array:
    """Returns the logistic loss of all pairs' cosines, balanced between positives and negatives."""
    scores = (
        inner(normalize_rows_smoothly(fake), normalize_rows_smoothly(real), "float32")
        / _TEMPERATURE
    )
    is_positive = fake_y[:, None] == real_y[None]
    errors = jax.nn.softplus(jnp.where(is_positive, -scores, scores))
    means = [
        (errors * mask).sum() / jnp.maximum(mask.sum(), 1) for mask in (is_positive, ~is_positive)
    ]
    return means[0] + means[1]


def _append_raw_descriptions(task: Task) -> Array:
    if task.descriptions is None:
        return task.class_vectors
    return np.hstack([task.class_vectors, np.asarray(task.descriptions)[: task.num_classes]])


def _get_name_width(params: Params, default: int) -> int:
    return params["describer"]["centres"].shape[1] if "describer" in params else default


def _join_descriptions(params: Params, vectors: Array) -> jax.Array:
    """Returns [a, b], with b centred on the seen descriptions and scaled to the norm of a.

    A class without a description gets the one that its name predicts, or, if training had no
    descriptions either, its name again.
    """
    if "describer" not in params:
        return jnp.hstack([vectors, vectors])
    describer = KernelRidge(**params["describer"])
    names, raw = jnp.split(vectors, [describer.centres.shape[1]], axis=1)
    descriptions = normalize_rows_smoothly(raw) if raw.shape[1] else describer.predict(names)
    return jnp.hstack(
        [
            names,
            safe_norm(names)[:, None]
            * normalize_rows_smoothly(descriptions - describer.mean[None]),
        ]
    )
