"""DAA (Zhao et al., 2023, "Generating Diverse Augmented Attributes ..."), by way of SDFA.

SDFA is the same authors' "Boosting Generative Zero-Shot Learning by Synthesizing Diverse
Features with Attribute Augmentation" (2022).
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spot_jax.core.dense import apply_perceptron, init_perceptron
from spot_jax.core.softmax import compute_cross_entropy
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.base import RECONSTRUCTED
from spot_jax.generators.clusters import fit_kmeans
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import safe_norm
from spot_jax.generators.wgan import Wgan

# Among candidates, SDFA's unmasked class vector is this many times as frequent as each mask.
_UNMASKED_COPIES = 4


class Daa(Wgan):
    """f-CLSWGAN that also generates from class vectors with one group of attributes zeroed.

    Attributes:
      groups: the maximum number of groups: k-means clusters of the seen classes' attribute columns.
      masked_weight: of the masked fakes' terms, relative to the unmasked ones'.
      group_weight: of the loss of a linear head that predicts the masked group.
      norm_weight: of the sum of the norms of the decoder's arrays.
    """

    provenance = RECONSTRUCTED

    masked_weight: float
    group_weight: float
    norm_weight: float
    groups: int = struct.field(pytree_node=False)

    def fit_helpers(self, key: Key, task: Task) -> Params:
        columns = np.asarray(task.class_vectors)[: task.num_seen].T
        # Groups are numbered from 1, so mask 0 leaves the vector unmasked.
        return super().fit_helpers(key, task) | {"groups": 1 + fit_kmeans(columns, self.groups)}

    def own_networks(self, key: Key, task: Task) -> Params:
        x, vectors = get_example_inputs(task)
        return {"namer": init_perceptron(key, x.shape[1], 1 + min(self.groups, vectors.shape[1]))}

    def roles(self) -> Roles:
        return Roles(with_generator=("namer",), kept=("groups",))

    def noise_width(self, vector_width: int) -> int:
        return self.noise or 2 * vector_width

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        num_groups = params["groups"].max()
        return self._sample_masked(
            params, key, class_vectors, num_groups / (num_groups + _UNMASKED_COPIES)
        )[0]

    def fakes(self, params: Params, key: Key, batch: Batch) -> jax.Array:
        # In expectation this is L_D(unmasked) + w L_D(masked), at the cost of one of them.
        mask_prob = self.masked_weight / (1 + self.masked_weight)
        return self._sample_masked(params, key, batch.vectors, mask_prob)[0]

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        size, num_groups = len(batch.y), params["groups"].max()
        mask_probs = jnp.repeat(jnp.arange(2.0), size)  # Unmasked fakes, then masked.
        fakes, masks = self._sample_masked(params, key, jnp.tile(batch.vectors, (2, 1)), mask_probs)
        masked_terms = self.fake_losses(params, fakes[size:], batch)
        group_logits = apply_perceptron(params["namer"], fakes, self.dtype)
        errors = compute_cross_entropy(group_logits.T, masks)
        loss = (errors[:size].mean() + num_groups * errors[size:].mean()) / (1 + num_groups)
        norms = [safe_norm(part.ravel()) for part in jax.tree.leaves(params["decoder"])]
        return self.fake_losses(params, fakes[:size], batch) | {
            "masked_loss": self.masked_weight * sum(masked_terms.values(), jnp.zeros(())),
            "group_loss": self.group_weight * loss,
            "norm_loss": self.norm_weight * sum(norms, jnp.zeros(())),
        }

    def _sample_masked(
        self, params: Params, key: Key, vectors: Array, mask_prob: Array | float
    ) -> tuple[jax.Array, jax.Array]:
        """Returns fakes [N, d] and masks [N]. A group is masked with probability `mask_prob`."""
        key, mask_key, group_key = jax.random.split(key, 3)
        groups, shape = params["groups"], (len(vectors),)
        masks = jax.random.randint(group_key, shape, 1, 1 + groups.max())
        masks *= jax.random.bernoulli(mask_key, mask_prob, shape)
        # Masked last, since noise on the vectors would hide which group is zeroed.
        noise, noisy = self.sample_inputs(params, key, vectors)
        return self.generate(params, noise, mask_vectors(noisy, groups, masks)), masks


def mask_vectors(vectors: Array, groups: Array, masks: Array) -> jax.Array:
    """Zeroes `vectors` [N, A] where the column's `groups` [A] equals the row's `masks` [N]."""
    return jnp.where(groups[None] == masks[:, None], 0, vectors)
