"""The state of adversarial training, and the inputs of its steps."""

from typing import Any, NamedTuple

import jax
import optax
from flax import struct

from spot_jax.core.types import Array, Params, Task


def get_example_inputs(task: Task) -> tuple[Array, Array]:
    """Returns a row [1, d] and a class vector [1, A], for the networks' shape inference."""
    return task.rows.x[:1], task.class_vectors[:1]


class Batch(NamedTuple):
    """Real rows x [N, d], their labels y [N] and their classes' vectors [N, A]."""

    x: jax.Array
    y: jax.Array
    vectors: jax.Array


class CriticBatch(NamedTuple):
    """Real and fake rows [N, d] for a critic to distinguish, given conditions [N, A]."""

    real: Array
    fake: Array
    conditions: Array


class Roles(NamedTuple):
    """The names of the auxiliary networks and helpers that are updated or stored.

    Attributes:
      with_critic: updated by `real_losses`, in each critic step.
      with_generator: updated by `generator_losses`, together with the decoder.
      kept: stored after training, to sample or to refine.
    """

    with_critic: tuple[str, ...] = ()
    with_generator: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()


class TrainState(struct.PyTreeNode):
    """One network's weights and its optimizer's state."""

    params: Params
    opt_state: Any

    def apply_gradient(
        self, optimizer: optax.GradientTransformation, gradient: Params
    ) -> TrainState:
        updates, opt_state = optimizer.update(gradient, self.opt_state)
        return TrainState(optax.apply_updates(self.params, updates), opt_state)


class GanState(struct.PyTreeNode):
    """The training state.

    Attributes:
      networks: "decoder", "critic" and the auxiliary networks.
      frozen: the weights of the pretrained networks.
      average: the moving average of the decoder's weights, if averaging is on.
      penalty_weight: the gradient penalty's λ, if it adapts.
    """

    networks: dict[str, TrainState]
    frozen: Params
    average: Params | None
    penalty_weight: jax.Array | None
