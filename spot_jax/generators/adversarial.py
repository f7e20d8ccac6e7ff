"""The conditional WGAN-GP loop. Subclasses add auxiliary networks and loss terms.

Every loss is a function of `params`, which maps names to network weights and frozen helpers.
`Roles` lists the entries that each loss updates; the others are treated as constants.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import struct
from jax import lax
from jax.tree_util import Partial

from spot_jax.core.dense import Network
from spot_jax.core.device_arrays import download
from spot_jax.core.keys import to_philox_key
from spot_jax.core.types import Array, Key, Loop, Metrics, Params, Rows, Task
from spot_jax.generators.base import USER_CODE, FitPlan, Generator
from spot_jax.generators.critic import Critic, apply_critic, compute_critic_gradient
from spot_jax.generators.gan_state import (
    Batch,
    CriticBatch,
    GanState,
    Roles,
    TrainState,
    get_example_inputs,
)

PHASE = "adversarial"
PENALTY_WEIGHT = 10.0
# Unrolling lets a GPU overlap critic steps. More than the usual five only adds compile time.
_GPU_UNROLL = 5
States = dict[str, TrainState]


class Decoder(Network):
    """G(z, a)."""

    @nn.compact
    def __call__(self, noise: Array, vectors: Array) -> jax.Array:
        return self.apply_output_layer(self.apply_hidden_layer(jnp.hstack([noise, vectors])))


class Adversarial(Generator):
    """An iteration is `critic_steps` critic steps on fresh batches, then one generator step.

    Attributes:
      learning_rate: the default for all networks.
      vector_noise: noise on the class vectors of the generator, but not of the critic, relative to
        the seen vectors' standard deviation. It smooths the interpolation to unseen classes.
      steps: the number of iterations, or None for `epochs` times the number of batches.
      hidden: the hidden units of decoder and critic, from which other networks' are derived.
      noise: the noise's width, or None for the class vectors' width.
      averaging: the decay of the decoder's moving average, which is used to sample; 0 is off.
      rectified: whether features are made non-negative, as min-max scaled ones are.
      critic_rate_factor, critic_width_factor: the critic's learning rate and hidden units, in
        multiples of the decoder's; None is 1.
    """

    learning_rate: float
    vector_noise: float
    steps: int | None = struct.field(pytree_node=False)
    epochs: int | None = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    critic_steps: int = struct.field(pytree_node=False)
    hidden: int = struct.field(pytree_node=False)
    noise: int | None = struct.field(pytree_node=False)
    averaging: float = struct.field(pytree_node=False)
    rectified: bool = struct.field(pytree_node=False)
    critic_rate_factor: float | None = struct.field(default=None, kw_only=True)
    critic_width_factor: float | None = struct.field(pytree_node=False, default=None, kw_only=True)

    # Subclasses may override these methods.

    def fit_helpers(self, key: Key, task: Task) -> Params:
        """Returns frozen tables, computed before training and outside any compiled program."""
        return {}

    def pretrain(self, key: Key, task: Task) -> Params:
        """Returns frozen networks, trained inside the compiled `init`."""
        return {}

    def own_networks(self, key: Key, task: Task) -> Params:
        """Returns the initial weights of the auxiliary networks, by name."""
        return {}

    def roles(self) -> Roles:
        return Roles()

    def optimizer(self, name: str, task: Task) -> optax.GradientTransformation:
        return self.build_adam(self.rate(name))

    def noise_width(self, vector_width: int) -> int:
        return self.noise or vector_width

    def decoder(self, width: int = 0) -> Network:
        """Returns the module of G(z, a), with `width` output features."""
        return Decoder(self.dtype, self.hidden, width)

    def init_decoder(self, key: Key, task: Task) -> Params:
        x, vectors = get_example_inputs(task)
        noise = jnp.zeros((1, self.noise_width(vectors.shape[1])))
        return self.decoder(x.shape[1]).create(key, noise, vectors)

    def decode(self, params: Params, noise: Array, vectors: Array) -> jax.Array:
        """Returns G(z, a) [N, d], before `activate`."""
        return self.decoder().run(params["decoder"], noise, vectors)

    def activate(self, decoded: jax.Array) -> jax.Array:
        return jax.nn.relu(decoded) if self.rectified else decoded

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        return self.generate(params, *self.sample_inputs(params, key, class_vectors))

    def fakes(self, params: Params, key: Key, batch: Batch) -> jax.Array:
        """Generates the fakes [N, d] that the critic must distinguish from `batch.x`."""
        return self.sample(params, key, batch.vectors)

    def contests(self, params: Params, key: Key, batch: Batch) -> dict[str, CriticBatch]:
        """Returns each critic's training batch, by the critic's name."""
        return {"critic": CriticBatch(batch.x, self.fakes(params, key, batch), batch.vectors)}

    def real_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        """Returns weighted loss terms on real rows, for the networks in `Roles.with_critic`."""
        return {}

    def fake_losses(self, params: Params, fake: jax.Array, batch: Batch) -> Metrics:
        """Returns weighted loss terms on `fake` [N, d], which has one row per row of `batch`."""
        scores = apply_critic(params["critic"], fake, batch.vectors, self.dtype)
        return {"adversarial_loss": -scores.mean()}

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        """Returns all weighted loss terms of the generator step."""
        return self.fake_losses(params, self.fakes(params, key, batch), batch)

    def adapts_penalty(self) -> bool:
        return False

    def shares_fakes(self) -> bool:
        """Whether an iteration's steps all use one batch of fakes, each with new real rows."""
        return False

    # Shared by all subclasses.

    def build_adam(
        self, learning_rate: optax.ScalarOrSchedule, momentum: float = 0.5
    ) -> optax.GradientTransformation:
        # Adam's memory traffic takes half of an iteration. The first moment decays within a few
        # steps, so storing it in the matmuls' dtype loses no accuracy.
        return optax.adam(learning_rate, b1=momentum, mu_dtype=self.dtype)

    def rate(self, name: str) -> float:
        factor = self.critic_rate_factor if name == "critic" else None
        return self.learning_rate * (1 if factor is None else factor)

    def compute_jitter(self, task: Task) -> np.float32:
        """Returns the standard deviation of the noise on class vectors."""
        vector_std = np.asarray(task.class_vectors)[: task.num_seen].std(axis=0).mean()
        return np.float32(self.vector_noise * vector_std)

    def scale_width(self, divisor: int) -> int:
        """Returns the hidden units of a network `divisor` times smaller than the decoder."""
        return math.ceil(self.hidden / divisor)

    def sample_inputs(
        self, params: Params, key: Key, vectors: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Samples the decoder's inputs: noise [N, Z], and `vectors` [N, A] plus jitter."""
        noise_key, vector_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (len(vectors), self.noise_width(vectors.shape[1])))
        return noise, vectors + params["jitter"] * jax.random.normal(vector_key, vectors.shape)

    def generate(self, params: Params, noise: Array, vectors: Array) -> jax.Array:
        return self.activate(self.decode(params, noise, vectors))

    def num_steps(self, task: Task) -> int:
        batch_count = math.ceil(np.count_nonzero(task.rows.weight) / self.batch_size)
        return self.steps or (self.epochs or 0) * batch_count

    def weights(self, params: Params) -> Params:
        names = ("decoder", *self.roles().with_generator)
        return {name: params[name] for name in names if name in params}

    def plan_fit(self, key: Key, task: Task) -> FitPlan:
        helpers = {}
        if type(self).fit_helpers is not Adversarial.fit_helpers:
            helpers = self.fit_helpers(key, jax.device_put(download(task)))  # A scan may index it.
        return FitPlan({PHASE: self.loop(task, helpers)}, itemgetter(PHASE))

    def loop(self, task: Task, helpers: Params) -> Loop:
        cls, helpers = type(self), {"jitter": self.compute_jitter(task)} | helpers
        if self.shares_fakes():
            helpers["class_ranges"] = _index_class_ranges(task.rows)
        return Loop(
            init=Partial(cls.init, self, task),
            step=Partial(cls.step, self, task, helpers),
            result=Partial(cls.result, self, helpers),
            num_steps=self.num_steps(task),
        )

    def init(self, task: Task, key: Key) -> GanState:
        decoder_key, critic_key, auxiliary_key, frozen_key = self._split_key(key, 4)
        critic = Critic(math.ceil(self.hidden * (self.critic_width_factor or 1)), self.dtype)
        networks = {
            "decoder": self.init_decoder(decoder_key, task),
            "critic": critic.init(critic_key, *get_example_inputs(task))["params"],
            **self.own_networks(auxiliary_key, task),
        }
        return GanState(
            {n: TrainState(p, self.optimizer(n, task).init(p)) for n, p in networks.items()},
            self.pretrain(frozen_key, task),
            networks["decoder"] if self.averaging else None,
            jnp.float32(PENALTY_WEIGHT) if self.adapts_penalty() else None,
        )

    def collect_params(self, helpers: Params, state: GanState) -> Params:
        """Returns the `params` of the losses: frozen networks, helpers and trained networks."""
        return state.frozen | helpers | _get_network_params(state.networks)

    def step(
        self, task: Task, helpers: Params, state: GanState, key: Key
    ) -> tuple[GanState, Metrics]:
        batch_key, fake_key, critic_key, generator_key = self._split_key(key, 4)
        rows = self._sample_row_indices(batch_key, task, helpers).ravel()
        x, y = jnp.asarray(task.rows.x[rows]), jnp.asarray(task.rows.y[rows])
        batches = Batch(x, y, jnp.asarray(task.class_vectors[y]))
        last_batch = jax.tree.map(lambda part: part[-self.batch_size :], batches)
        params = self.collect_params(helpers, state)
        if self.shares_fakes():  # XLA merges this forward pass with the generator step's.
            fakes = jnp.tile(self.fakes(params, generator_key, last_batch), (self.critic_steps, 1))
            critic_batches = {"critic": CriticBatch(x, fakes, batches.vectors)}
        else:  # The generator is fixed during the critic steps, so one pass makes all fakes.
            critic_batches = self.contests(params, fake_key, batches)
        state, metrics = self._run_critic_steps(
            task, params, state, critic_key, batches, critic_batches
        )

        gradients, losses = compute_gradients(
            lambda params: self.generator_losses(params, generator_key, last_batch),
            params | _get_network_params(state.networks),
            ("decoder", *self.roles().with_generator),
        )
        networks = self._update_networks(task, state.networks, gradients)
        average = state.average and optax.incremental_update(
            networks["decoder"].params, state.average, 1 - self.averaging
        )
        return state.replace(networks=networks, average=average), metrics | losses

    def result(self, helpers: Params, state: GanState) -> Params:
        params = self.collect_params(helpers, state)
        kept = {name: x for name, x in params.items() if name in ("jitter", *self.roles().kept)}
        return kept | {"decoder": state.average or params["decoder"]}

    def _split_key(self, key: Key, count: int) -> Key:
        return jax.random.split(key if self.provenance == USER_CODE else to_philox_key(key), count)

    def _sample_row_indices(self, key: Key, task: Task, helpers: Params) -> jax.Array:
        """Returns [critic_steps, batch_size]. For shared fakes, each column has a single class."""
        shape, row_count = (self.critic_steps, self.batch_size), jnp.count_nonzero(task.rows.weight)
        if not self.shares_fakes():
            return jax.random.randint(key, shape, 0, row_count)
        order, starts, stops = helpers["class_ranges"]
        class_key, row_key = jax.random.split(key)
        positions = jax.random.randint(class_key, (1, self.batch_size), 0, row_count)
        return order[jax.random.randint(row_key, shape, starts[positions], stops[positions])]

    def _run_critic_steps(
        self,
        task: Task,
        params: Params,
        state: GanState,
        key: Key,
        batches: Batch,
        critic_batches: dict[str, CriticBatch],
    ) -> tuple[GanState, Metrics]:
        shape, auxiliary_names = (self.critic_steps, self.batch_size), self.roles().with_critic
        weight = PENALTY_WEIGHT if state.penalty_weight is None else state.penalty_weight

        def critic_step(
            networks: States, inputs: tuple[Batch, dict[str, CriticBatch], jax.Array, Key]
        ) -> tuple[States, Metrics]:
            batch, critic_batches, mix, step_key = inputs
            gradients, metrics = compute_gradients(
                lambda params: self.real_losses(params, step_key, batch),
                params | _get_network_params(networks),
                auxiliary_names,
            )
            for name, critic_batch in critic_batches.items():
                gradients[name], terms = compute_critic_gradient(
                    networks[name].params, *critic_batch, mix, weight, self.dtype
                )
                metrics |= {name.removesuffix("critic") + term: x for term, x in terms.items()}
            return self._update_networks(task, networks, gradients), metrics

        batches, critic_batches = jax.tree.map(
            lambda part: part.reshape(shape + part.shape[1:]), (batches, critic_batches)
        )
        keys = jax.random.split(jax.random.fold_in(key, 1), self.critic_steps)
        scan_steps = partial(
            lax.scan,
            critic_step,
            {name: state.networks[name] for name in (*critic_batches, *auxiliary_names)},
            (batches, critic_batches, jax.random.uniform(key, shape), keys),
        )
        networks, history = lax.platform_dependent(
            cuda=partial(scan_steps, unroll=_GPU_UNROLL), default=scan_steps
        )
        state = state.replace(networks=state.networks | networks)
        metrics = jax.tree.map(jnp.mean, history)
        if state.penalty_weight is None:
            return state, metrics
        weight = adapt_penalty_weight(state.penalty_weight, metrics["penalty"])
        return state.replace(penalty_weight=weight), metrics | {"penalty_weight": weight}

    def _update_networks(self, task: Task, networks: States, gradients: Params) -> States:
        return networks | {
            name: networks[name].apply_gradient(self.optimizer(name, task), gradient)
            for name, gradient in gradients.items()
        }


def compute_gradients(
    compute_losses: Callable[[Params], Metrics], params: Params, names: tuple[str, ...]
) -> tuple[Params, Metrics]:
    """Returns the gradient of the summed loss terms for each network in `names`, and the terms."""

    def compute_total_loss(trainable: Params) -> tuple[jax.Array, Metrics]:
        terms = compute_losses(params | trainable)
        return sum(terms.values(), jnp.zeros(())), terms

    return jax.grad(compute_total_loss, has_aux=True)({name: params[name] for name in names})


def adapt_penalty_weight(weight: jax.Array, penalty: jax.Array) -> jax.Array:
    """Applies the f-VAEGAN family's rule, which keeps `penalty` (not the gradient norm) near 1."""
    factor = jnp.where(penalty > 1.05, 1.1, jnp.where(penalty < 1.001, 1 / 1.1, 1))
    return jnp.maximum(weight * factor, 1e-6)


def _index_class_ranges(rows: Rows) -> np.ndarray:
    """Returns [3, N]: the row indices sorted by class, and each position's class range in them."""
    order = np.argsort(rows.labels, kind="stable")
    bounds = (np.searchsorted(rows.labels[order], rows.labels[order], x) for x in ("left", "right"))
    return np.pad(np.int32([order, *bounds]), ((0, 0), (0, len(rows.y) - len(order))))


def _get_network_params(networks: States) -> Params:
    return {name: network.params for name, network in networks.items()}
