"""The stages and the ResNet in PyTorch, written idiomatically, as timing baselines."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid

from spot_jax.selection.network import SelectorPolicy, compute_sinusoids
from spot_jax.selection.updates import Ppo, Rollouts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_float32_matmul_precision("highest")  # No TF32, as in the JAX workloads.


class ExecutionMode(NamedTuple):
    """bfloat16 is by autocast. `compiled` is torch.compile, and on a GPU a CUDA graph too."""

    dtype: str
    fused_adam: bool = False
    compiled: bool = False


def _build_network(*layers: nn.Module) -> nn.Sequential:
    network = nn.Sequential(*layers)
    for name, weights in network.named_parameters():
        nn.init.normal_(weights, 0, 0.02 if name.endswith("weight") else 0)
    return network.to(DEVICE)


def _to_tensors(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor(array, device=DEVICE) for array in arrays]


def _autocast(mode: ExecutionMode) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=mode.dtype == "bfloat16")


def _build_adam(
    network: nn.Module, learning_rate: float, momentum: float, mode: ExecutionMode
) -> torch.optim.Adam:
    options = {"fused": True, "capturable": DEVICE == "cuda"} if mode.fused_adam else {}
    return torch.optim.Adam(network.parameters(), learning_rate, (momentum, 0.999), **options)


def _take_gradient_step(
    mode: ExecutionMode, adam: torch.optim.Adam, loss_fn: Callable, *inputs: torch.Tensor
) -> None:
    adam.zero_grad()
    with _autocast(mode):
        loss = loss_fn(*inputs)
    loss.backward()
    adam.step()


def run_and_synchronize(function: Callable[[], object], repeat_count: int) -> None:
    """Calls `function` `repeat_count` times, then synchronises the GPU if there is one."""
    for _ in range(repeat_count):
        function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def capture_cuda_graph(function: Callable[[], object]) -> Callable[[], object]:
    """Returns `function` as one CUDA graph, which removes Python and kernel launch overhead."""
    if DEVICE != "cuda":
        return function
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run_and_synchronize(function, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    graph.function = function  # The graph reads tensors that only this closure keeps alive.
    return graph.replay


def build_wgan_iteration(
    features: np.ndarray,
    labels: np.ndarray,
    class_vectors: np.ndarray,
    mode: ExecutionMode,
    hidden: int = 4096,
    batch_size: int = 64,
) -> Callable[[], None]:
    """Returns a function that runs five critic steps and one generator step of f-CLSWGAN."""
    x, y, a = _to_tensors(features, labels.astype(np.int64), class_vectors)
    width, noise_width = x.shape[1], a.shape[1]
    generator = _build_network(
        nn.Linear(2 * noise_width, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, width), nn.ReLU()
    )
    critic = _build_network(
        nn.Linear(width + noise_width, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, 1)
    )
    classifier = _build_network(nn.Linear(width, int(y.max()) + 1)).requires_grad_(False)
    generator_adam, critic_adam = (
        _build_adam(part, 1e-4, 0.5, mode) for part in (generator, critic)
    )
    take_step = partial(_take_gradient_step, mode)

    def generate_features(vectors: torch.Tensor) -> torch.Tensor:
        return generator(torch.cat([torch.randn_like(vectors), vectors], 1)).float()

    def apply_critic(rows: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        return critic(torch.cat([rows, vectors], 1)).float()

    def compute_input_gradient(rows: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        if mode.compiled:  # torch.compile cannot differentiate autograd.grad again.
            return torch.func.grad(lambda rows: apply_critic(rows, vectors).sum())(rows)
        rows.requires_grad_()
        return torch.autograd.grad(apply_critic(rows, vectors).sum(), rows, create_graph=True)[0]

    def critic_loss(real: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        mix_weight = torch.rand_like(real[:, :1])
        with torch.no_grad():
            fake = generate_features(vectors)
        gradient = compute_input_gradient(mix_weight * real + (1 - mix_weight) * fake, vectors)
        wasserstein_loss = apply_critic(fake, vectors).mean() - apply_critic(real, vectors).mean()
        return wasserstein_loss + 10 * (gradient.norm(dim=1) - 1).square().mean()

    def generator_loss(labels: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        fake = generate_features(vectors)
        return 0.01 * cross_entropy(classifier(fake), labels) - apply_critic(fake, vectors).mean()

    if mode.compiled:
        critic_loss, generator_loss = torch.compile(critic_loss), torch.compile(generator_loss)

    def run_iteration() -> None:
        critic.requires_grad_(True)
        for _ in range(5):
            rows = torch.randint(len(x), (batch_size,), device=DEVICE)
            take_step(critic_adam, critic_loss, x[rows], a[y[rows]])
        critic.requires_grad_(False)
        take_step(generator_adam, generator_loss, y[rows], a[y[rows]])

    return capture_cuda_graph(run_iteration) if mode.compiled else run_iteration


def build_classifier_fit(
    features: np.ndarray,
    labels: np.ndarray,
    batch_size: int,
    epochs: int,
    held_out: tuple[np.ndarray, np.ndarray] | None,
    mode: ExecutionMode,
) -> Callable[[], None]:
    """Returns a function that fits the reference's softmax and scores any `held_out` per epoch."""
    x, y = _to_tensors(features, labels.astype(np.int64))
    validation = held_out and _to_tensors(held_out[0], held_out[1].astype(np.int64))
    model = _build_network(nn.Linear(x.shape[1], int(y.max()) + 1))
    adam, step_count = _build_adam(model, 1e-3, 0.5, mode), -(-len(x) // batch_size)
    order = torch.arange(step_count * batch_size, device=DEVICE) % len(x)

    def compute_loss(indices: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(x[indices]), y[indices])

    if mode.compiled:
        compute_loss = torch.compile(compute_loss)

    def run_epoch() -> None:
        for indices in order.split(batch_size):
            _take_gradient_step(mode, adam, compute_loss, indices)
        if validation:
            with torch.no_grad(), _autocast(mode):
                correct = (model(validation[0]).argmax(dim=1) == validation[1]).float()
                correct.new_zeros(model[0].out_features).index_add_(0, validation[1], correct)

    if mode.compiled:
        run_epoch = capture_cuda_graph(run_epoch)

    def fit() -> None:
        # Reinitialise in place, because a CUDA graph has captured these buffers.
        nn.init.normal_(model[0].weight, 0, 0.02)
        nn.init.zeros_(model[0].bias)
        for state in adam.state.values():
            for moment in state.values():
                moment.zero_()
        for _ in range(epochs):
            order[: len(x)] = torch.randperm(len(x), device=DEVICE)
            run_epoch()

    return fit


class Policy(nn.Module):
    """The selector's transformer, for pools that divide into whole chunks."""

    def __init__(self, input_width: int, length: int, network: SelectorPolicy) -> None:
        super().__init__()
        width, options = network.width, {"dropout": 0, "batch_first": True, "norm_first": True}
        self.register_buffer(
            "position_encodings", torch.tensor(network.positions * compute_sinusoids(length, width))
        )
        self.embedding, self.norm = nn.Linear(input_width, width), nn.LayerNorm(width)
        self.layers = nn.Sequential()
        for _ in range(network.layers):
            self.layers.append(
                nn.TransformerEncoderLayer(width, network.heads, 2 * width, **options)
            )
        self.policy, self.value = nn.Linear(width, 2), nn.Linear(width, 1)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = (
            self.embedding(tokens).view(-1, *self.position_encodings.shape)
            + self.position_encodings
        )
        x = self.norm(self.layers(x)).view(*tokens.shape[:2], -1)
        actions = self.policy(x).float()
        return actions[..., 1] - actions[..., 0], self.value(x.mean(dim=1)).float()[:, 0]


def build_ppo_update(
    pool: np.ndarray,
    rollouts: Rollouts,
    network: SelectorPolicy,
    ppo: Ppo,
    mode: ExecutionMode,
) -> Callable[[], None]:
    """Returns a function that runs PPO's epochs on `pool` [C, K, F], with `network`'s sizes."""
    tokens, keep, old_log_prob, advantages, returns = _to_tensors(
        pool, rollouts.keep, rollouts.log_prob, rollouts.advantages, rollouts.returns
    )
    policy = Policy(pool.shape[2], min(network.sequence, pool.shape[1]), network).to(DEVICE)
    adam = _build_adam(policy, ppo.learning_rate, 0.9, mode)

    def compute_loss(log_odds: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        ratio = (logsigmoid(torch.where(keep, log_odds, -log_odds)) - old_log_prob).exp()
        clipped = ratio.clamp(1 - ppo.clip, 1 + ppo.clip)
        surrogate = torch.minimum(ratio * advantages, clipped * advantages).mean()
        return (value - returns).square().mean() / 2 - surrogate

    if mode.compiled:
        compute_loss = torch.compile(compute_loss)
        policy.layers = nn.Sequential(*map(torch.compile, policy.layers))  # Compiled once for all.

    def update() -> None:
        for _ in range(ppo.epochs):
            _take_gradient_step(mode, adam, lambda: compute_loss(*policy(tokens)))

    return capture_cuda_graph(update) if mode.compiled else update
