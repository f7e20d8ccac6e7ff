"""f-CLSWGAN (Xian et al., 2018, "Feature Generating Networks for Zero-Shot Learning")."""

import jax
import numpy as np
from flax import struct

from spot_jax.core.linear import compute_right_singular_vectors
from spot_jax.core.softmax import AdamSchedule, compute_cross_entropy, compute_logits
from spot_jax.core.types import Key, Metrics, Params, Task
from spot_jax.generators.adversarial import PHASE, Adversarial
from spot_jax.generators.base import THIRD_PARTY_CODE, FitPlan
from spot_jax.generators.gan_state import Batch

_SPAN_GAIN = 1.4  # Adam moves a layer more slowly through fewer inputs.


class Wgan(Adversarial):
    """A WGAN-GP whose fakes must also be classified correctly by a frozen softmax of real rows.

    Attributes:
      classifier_epochs: of that softmax, whose learning rate is 0.05 / epochs; None is the
        reference's 50.
      seen_span: whether to train on the class vectors' coordinates in the span of the seen ones.
        Other directions contain only noise, and each costs as much time as a feature.
      shared_fakes: whether one batch of fakes serves all the steps of an iteration.
    """

    provenance = THIRD_PARTY_CODE

    classification_weight: float
    classifier_epochs: int | None = struct.field(pytree_node=False, default=None, kw_only=True)
    seen_span: bool | None = struct.field(pytree_node=False, default=None, kw_only=True)
    shared_fakes: bool | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def shares_fakes(self) -> bool:
        return bool(self.shared_fakes) and type(self) is Wgan  # A subclass may override `contests`.

    def plan_fit(self, key: Key, task: Task) -> FitPlan:
        vectors, count = np.asarray(task.class_vectors), task.num_seen
        # A subclass may read the vectors' original columns, or have other networks that take them.
        if not self.seen_span or count >= vectors.shape[1] or type(self) is not Wgan:
            return super().plan_fit(key, task)
        basis = _SPAN_GAIN * compute_right_singular_vectors(vectors[:count])[1].astype(np.float32)
        reduced, jitter = task.replace(class_vectors=vectors @ basis.T), self.compute_jitter(task)
        reduced_wgan = self.replace(noise=self.noise_width(vectors.shape[1]))

        def fold_basis(results: dict[str, Params]) -> Params:
            """Folds `basis` into the first layer, which then takes full-width class vectors."""
            decoder = results[PHASE]["decoder"]
            w_noise, w_vectors = np.split(np.asarray(decoder["hidden"]["kernel"]), [-count], 1)
            kernel = np.hstack([w_noise, w_vectors @ basis], dtype=np.float32)
            hidden = decoder["hidden"] | {"kernel": kernel}
            return {"decoder": decoder | {"hidden": hidden}, "jitter": jitter}

        loop = reduced_wgan.loop(reduced, {"jitter": _SPAN_GAIN * jitter})
        return FitPlan({PHASE: loop}, fold_basis)

    def pretrain(self, key: Key, task: Task) -> Params:
        epochs = self.classifier_epochs or 50
        schedule = AdamSchedule(0.05 / epochs, epochs, batch_size=100, dtype=self.dtype)
        return {"classifier": schedule.fit(key, task.rows, task.num_seen)[0]}

    def fake_losses(self, params: Params, fake: jax.Array, batch: Batch) -> Metrics:
        errors = compute_cross_entropy(
            compute_logits(params["classifier"], fake, self.dtype), batch.y
        )
        terms = {"classification_loss": self.classification_weight * errors.mean()}
        return super().fake_losses(params, fake, batch) | terms
