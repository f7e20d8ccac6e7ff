"""The plain baselines as kernels: of rows in the feature space, and as ensemble members."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from spot_jax.classifiers import plain
from spot_jax.classifiers.ensemble import scale_kernel
from spot_jax.classifiers.plain import COSINE, OPTIONS, KnownMeans, Prototypes, Statistics
from spot_jax.core.spaces import Space
from spot_jax.core.types import Params

# By member, its baseline and whether it scores only the seen or only the unseen classes. In a
# shared space the class vector says most about an unseen class, and the rows about a seen one.
PARTIAL_MEMBERS = {"mahalanobis-seen": ("mahalanobis", True), "cosine-unseen": (COSINE, False)}
_WEIGHT_KEYS = ("weight", "seen_weight")

type Options = dict[str, dict[str, float]]  # By baseline and option.


class PlainTask(NamedTuple):
    """What gives a task's baselines for any options.

    Attributes:
      cosine: [C, k], the kernel of the cosine to the raw class vectors, in a shared space.
      constant: the value of the space's last column if that is constant, and otherwise 0.
    """

    statistics: Statistics
    cosine: np.ndarray | None
    constant: float

    @classmethod
    def create(cls, statistics: Statistics, space: Space, vectors: np.ndarray) -> PlainTask:
        """For a task that `space` has mapped, whose raw class vectors are `vectors`."""
        cosine = space.compute_cosine_kernel(vectors) if space.has_cosine else None
        return cls(statistics, cosine, 0.0 if space.bias is None else float(space.bias[-1]))

    def fit_params(self, name: str, options: dict[str, float]) -> Params:
        """The "kernel" and "bias" of a `Linear` classifier of rows in the feature space."""
        if name == COSINE:
            return {"kernel": self.cosine}
        return self._convert_to_params(plain.fit_prototypes(self.statistics, name, options))

    def fit_member_kernels(
        self, options: Options, whitening: np.ndarray, known: KnownMeans | None = None
    ) -> dict[str, np.ndarray]:
        """Each plain member's kernel [C, k] for embedded rows: times `whitening`, and normalised.

        A constant column carries the bias, and then the predictions are the baseline's own.
        Without one, a distance becomes a cosine. `known` is of embedded rows.
        """
        known = known and known._replace(means=self._invert_embedding(known.means, whitening))
        return {
            name: self._fit_member_kernel(name, values, whitening, known)
            for name, values in select_baselines(options).items()
        }

    def _fit_member_kernel(
        self, name: str, options: dict[str, float], whitening: np.ndarray, known: KnownMeans | None
    ) -> np.ndarray:
        num_seen = len(self.statistics.within.means)
        if name in PARTIAL_MEMBERS:
            baseline, is_seen = PARTIAL_MEMBERS[name]
            kernel = self._fit_member_kernel(baseline, options, whitening, None)
            return kernel * ((np.arange(len(kernel)) < num_seen) == is_seen)[:, None]
        if name == COSINE:
            assert self.cosine is not None
            kernel = self.cosine
        else:
            prototypes = plain.fit_prototypes(self.statistics, name, options, known)
            kernel, squared_norms = prototypes
            if self.constant:
                kernel[:, -1] += self._convert_to_params(prototypes)["bias"] / self.constant
            else:
                kernel = kernel / np.sqrt(np.where(squared_norms > 0, squared_norms, 1))[:, None]
        kernel = kernel - kernel[:num_seen].mean(axis=0)
        return np.ascontiguousarray(linalg.solve_triangular(whitening, kernel.T).T, np.float32)

    def _invert_embedding(self, means: np.ndarray, whitening: np.ndarray) -> np.ndarray:
        """Means [U, k] of embedded rows, in the feature space.

        A constant column tells the norm that the embedding removed. Else it is the typical one.
        """
        centre, (variances, axes, _) = self.statistics.centre, self.statistics.total
        squares = np.square(np.vstack([centre, axes.T]) @ whitening).sum(axis=1)
        means = linalg.solve_triangular(whitening, means.T, trans="T").T
        means *= np.sqrt(squares[0] + squares[1:] @ variances)
        return means / (means[:, -1:] / self.constant).clip(0.1) if self.constant else means

    def _convert_to_params(self, prototypes: Prototypes) -> Params:
        kernel, squared_norms = prototypes
        return {"kernel": kernel, "bias": -squared_norms / 2 - kernel @ self.statistics.centre}


def sum_members(tuning: Params, kernels: dict[str, np.ndarray], num_seen: int) -> np.ndarray:
    """`Task.plain_kernel`, from the `kernels` of the plain members in an ensemble's `tuning`."""
    terms = []
    for name, kernel in kernels.items():
        weights = (float(tuning[name][key]) for key in _WEIGHT_KEYS if key in tuning[name])
        terms.append(scale_kernel(kernel, num_seen, *weights))
    return sum(terms[1:], terms[0])


def select_baselines(options: Options) -> Options:
    """The plain baselines among an ensemble's members."""
    return {name: values for name, values in options.items() if name in OPTIONS | PARTIAL_MEMBERS}


def remove_weights(tuning: Params | None) -> Options:
    """The members' options in an ensemble's `tuning`, by name in alphabetical order."""
    return {
        name: {key: float(x) for key, x in values.items() if key not in _WEIGHT_KEYS}
        for name, values in sorted((tuning or {}).items())
    }
