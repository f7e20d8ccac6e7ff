"""The default recipe's classifier: a weighted sum of linear ones with different errors."""

from typing import Any, Self

import numpy as np
from flax import struct

from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.linear import Linear
from spot_jax.core.linear import fit_whitenings, whiten_rows
from spot_jax.core.types import Array, Key, Params, Pool, Rows, Task

# The weight scales cosines so that their softmax is not near-uniform.
DEFAULT_TUNING = {"discriminant": {"weight": 15.0}}
MAX_BLOCK_CLASSES = 1024  # Unseen classes that are trained against each other.


class LinearEnsemble(Linear):
    """Its members see rows that are whitened within classes, and then L2-normalised.

    Normalising removes the difference in norm that would distinguish candidates from real rows.
    Tuned weights make the scores log-probabilities, even with a single member.

    Attributes:
      members: by the names that `classifier.name` joins.
      weights: of each member's scores.
      seen_weights: of its scores of the seen classes, where those have their own.
      shrinkage: of the covariance that whitens the rows.
      num_unseen: of the real task. Above `MAX_BLOCK_CLASSES` only the discriminant is trained,
        since the other members' scores are not comparable between blocks.
      has_plain: whether tuning adds the plain baselines, whose sum is `Task.plain_kernel`.
    """

    members: dict[str, Linear]
    weights: dict[str, float]
    shrinkage: float
    num_unseen: int = 0
    has_plain: bool = struct.field(pytree_node=False, default=False)
    seen_weights: dict[str, float] = struct.field(default_factory=dict)

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return all(member.differentiable for member in self.members.values())

    def fit_embedding(self, task: Task) -> Params:
        return {"whitening": fit_whitenings([task.rows], self.shrinkage)[0]}

    def embed[Part: (Rows, Pool)](self, embedding: Params, part: Part) -> Part:
        return part.replace(x=whiten_rows(np.asarray(part.x), embedding["whitening"]))

    def tuned(self, tuning: Params) -> Self:
        names = (name for name in tuning if name in self.members)
        floats = {name: {key: float(x) for key, x in tuning[name].items()} for name in names}
        weights = {name: values.pop("weight") for name, values in floats.items()}
        seen_weights = {
            name: x.pop("seen_weight") for name, x in floats.items() if "seen_weight" in x
        }
        members = {name: self.members[name].replace(**values) for name, values in floats.items()}
        return self.replace(members=members, weights=weights, seen_weights=seen_weights)

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        return self.sum_fits(
            task, {name: m.fit(key, task, pool, weight) for name, m in self.members.items()}
        )

    def warm_start(self, params: Params, task: Task, pool: Pool) -> Params:
        return {n: m.warm_start(params["members"][n], task, pool) for n, m in self.members.items()}

    def bind_pool(self, start: Params, task: Task, pool: Pool) -> Params:
        return {n: m.bind_pool(start[n], task, pool) for n, m in self.members.items()}

    def refit(self, start: Params, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        fits = {n: m.refit(start[n], key, task, pool, weight) for n, m in self.members.items()}
        return self.sum_fits(task, fits)

    def sum_fits(self, task: Task, fits: dict[str, Params]) -> Params:
        """Returns the ensemble's params: the weighted sum of the kernels in `fits`, and `fits`."""
        kernels = (
            scale_kernel(
                fits[x]["kernel"], task.num_seen, self.weights[x], self.seen_weights.get(x)
            )
            for x in sorted(fits)
        )
        kernel = sum(kernels, 0 if task.plain_kernel is None else task.plain_kernel)
        return {"kernel": kernel, "members": fits}


def scale_kernel(kernel: Array, num_seen: int, weight: Any, seen_weight: Any = None) -> Any:
    """`kernel` [classes, d] times `weight`, or in the seen classes' rows any `seen_weight`."""
    if seen_weight is None:
        return weight * kernel
    is_seen = np.float32(np.arange(len(kernel)) < num_seen)[:, None]
    return (weight * (1 - is_seen) + seen_weight * is_seen) * kernel


def is_ensemble(classifier: Classifier) -> bool:
    """Whether `classifier` is a `LinearEnsemble`, with or without a gate."""
    return isinstance(classifier.rewarded(), LinearEnsemble)
