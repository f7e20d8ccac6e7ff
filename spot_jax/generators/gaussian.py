"""A closed-form generator: regressed class means under one shared covariance."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from spot_jax.core.linear import (
    KernelRidge,
    compute_class_moments,
    fit_kernel_ridge,
    shrink_covariance,
)
from spot_jax.core.types import Array, Key, Params, Task
from spot_jax.generators.base import THIS_PACKAGE, FitPlan, Generator


class Gaussian(Generator):
    """x ~ N(mean(a), within + residual_weight * between), with mean(a) from kernel ridge.

    `within` is the shrunk within-class covariance. `between` is that of the errors with which
    each seen mean is predicted from the others, which estimates the error of an unseen mean.
    """

    provenance = THIS_PACKAGE

    shrinkage: float
    residual_weight: float

    @property
    def partners(self) -> np.ndarray:
        return np.minimum(np.arange(self.pool_size) ^ 1, self.pool_size - 1)

    def plan_fit(self, key: Key, task: Task) -> FitPlan:
        return FitPlan({}, lambda _: self._fit_closed_form(task))

    def _fit_closed_form(self, task: Task) -> Params:
        ((means, within),) = compute_class_moments([task.rows])
        within = shrink_covariance(within, self.shrinkage)
        vectors = np.asarray(task.class_vectors[: task.num_seen])
        ridge, errors = fit_kernel_ridge(vectors, means, sloped=True)
        between = errors.T @ errors / len(errors)
        factor = linalg.cholesky(within + self.residual_weight * between, lower=True)
        params = {"ridge": ridge._asdict(), "factor": factor}
        return jax.tree.map(lambda array: np.asarray(array, np.float32), params)

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        return _add_noise(
            KernelRidge(**params["ridge"]).predict(class_vectors), params["factor"], key
        )

    def sample_class(self, params: Params, key: Key, class_vector: Array) -> jax.Array:
        if type(self).sample is not Gaussian.sample:
            return super().sample_class(params, key, class_vector)
        mean = KernelRidge(**params["ridge"]).predict(class_vector[None])
        return _add_noise(jnp.tile(mean, (self.pool_size, 1)), params["factor"], key)

    def weights(self, params: Params) -> Params:
        return {"ridge": get_ridge_weights(params["ridge"]), "factor": params["factor"]}


def get_ridge_weights(ridge: Params) -> Params:
    """Returns the trainable fields of a `KernelRidge`, which exclude its centres."""
    return {name: ridge[name] for name in ("coefficients", "mean")}


def _add_noise(means: jax.Array, factor: Array, key: Key) -> jax.Array:
    """Adjacent rows get opposite noise, so a class's candidates have exactly the class mean."""
    noise = jax.random.normal(key, (-(-len(means) // 2), means.shape[1])) @ factor.T
    return means + jnp.stack([noise, -noise], axis=1).reshape(-1, noise.shape[1])[: len(means)]
