"""The learned selector's parts, as a library. Each works under `jax.jit` and `jax.vmap`.

`docs/library.md` trains a policy with them in a `lax.scan`.
"""

from spot_jax.core.types import PooledTask
from spot_jax.selection import advantages
from spot_jax.selection.advantages import Rollout
from spot_jax.selection.base import Selector
from spot_jax.selection.network import SelectorPolicy
from spot_jax.selection.rewards import Reward, SeenReward, ZeroShotReward
from spot_jax.selection.sampling import sample_rollout
from spot_jax.selection.tokens import compute_margin_tokens
from spot_jax.selection.updates import Ppo, Reinforce, Rollouts, Trpo, Update

__all__ = [
    "PooledTask",
    "Ppo",
    "Reinforce",
    "Reward",
    "Rollout",
    "Rollouts",
    "SeenReward",
    "Selector",
    "SelectorPolicy",
    "Trpo",
    "Update",
    "ZeroShotReward",
    "advantages",
    "compute_margin_tokens",
    "sample_rollout",
]
