"""From a run's settings to its selector, its controls and its baselines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flax import linen as nn

from spot_jax.classifiers.base import Classifier
from spot_jax.config.parts import NETWORKS
from spot_jax.errors import SpotError
from spot_jax.generators import Generator
from spot_jax.method.parts import build_part, load_part
from spot_jax.selection import baselines, coresets, sampling, valuation
from spot_jax.selection.advantages import ADVANTAGES
from spot_jax.selection.base import Selector, list_candidate_counts
from spot_jax.selection.learned import Herded, Learned
from spot_jax.selection.network import SelectorPolicy
from spot_jax.selection.plugin_network import PluginPolicy
from spot_jax.selection.rewards import REWARDS, DifferentiableSeenReward, Reward, SeenReward
from spot_jax.selection.tokens import TOKENS
from spot_jax.selection.training import Trainer
from spot_jax.selection.updates import UPDATES, Trpo, Update

FIXED_SELECTORS: dict[str, type[Selector]] = {
    "rule": baselines.Rule,
    "herding": baselines.Herding,
    "margin": baselines.Margin,
    "k_center": coresets.KCenter,
    "covariance_matching": coresets.CovarianceMatching,
    "knn_shapley": valuation.KnnShapley,
    "influence": valuation.Influence,
}
# The initial log-odds are this times log(N / rank), so only ranks within N/3 of N are uncertain.
_PRIOR_SCALE = 6.0


@dataclass(frozen=True)
class SelectorBuilder:
    """Builds selectors from the `selector.*` `settings`, for a run with these other parts."""

    settings: Mapping[str, Any]
    generator: Generator
    classifier: Classifier
    reward_episode_count: int
    budget: int | None

    def build_selector(
        self, name: Any, key: str = "selector.name", network: Any = None
    ) -> Selector:
        """The selector `name`, a value of the setting `key`. A learned one may have a `network`."""
        if name == "random":
            return baselines.Random(self.generator.partners)
        if name in NETWORKS:
            return self._build_learned(name, network)
        selector: Selector = build_part(
            load_part(name, FIXED_SELECTORS, key, Selector), self.settings
        )
        return selector

    def build_side_trainer(self, kind: str) -> Trainer:
        """The policy starts as the rule's log-odds, which are its first token.

        It has half the layers and half the learning rate: more moves it away from a good start.
        """
        settings, update = self.settings, self._build_update()
        layers = -(-settings["layers"] // 2)
        trainer: Trainer = build_part(
            Trainer,
            settings,
            policy=self._build_policy(kind=kind, layers=layers, prior=1.0),
            advantage=ADVANTAGES["gradient"],
            update=update.replace(learning_rate=update.learning_rate / 2),
            budget=None,
        )
        return trainer

    def _build_learned(self, kind: str, network: Any) -> Learned:
        settings, update = self.settings, self._build_update()
        reward = load_part(settings["reward"], REWARDS, "selector.reward", Reward)
        if reward is SeenReward and settings["advantage"] == "gradient":
            reward = DifferentiableSeenReward
        if not (self.reward_episode_count or reward.on_seen_classes):
            raise SpotError(
                f"selector.reward={settings['reward']} needs episodes.reward of 1 or more, but it "
                "is 0."
            )
        shortlist = settings["shortlist"]
        prior = _PRIOR_SCALE if shortlist else 0.0
        policy: SelectorPolicy | PluginPolicy
        if network:
            module = load_part(network, {}, "selector.network", nn.Module)
            policy = PluginPolicy(build_part(module, settings, name=None), prior)
        else:
            # Only the paper's has large products. cuDNN lacks TRPO's forward derivative.
            dtype = "float32" if shortlist or isinstance(update, Trpo) else self.classifier.dtype
            policy = self._build_policy(
                kind=kind, positions=not shortlist, prior=prior, dtype=dtype
            )
        advantage = self._load_advantage(reward)
        trainer = build_part(
            Trainer, settings, policy=policy, advantage=advantage, update=update, budget=self.budget
        )
        tokens = load_part(settings["tokens"], TOKENS, "selector.tokens")
        if shortlist:
            return Learned(trainer, tokens, reward, shortlist)
        trainer = trainer.replace(decode=sampling.keep_fixed_sample)
        if not settings["herding"]:
            return Learned(trainer, tokens, reward, shortlist)
        if reward.differentiable:  # Other rewards need weights of 0 or 1.
            trainer = trainer.replace(decode=sampling.compute_soft_weights)
        depth = list_candidate_counts(self.generator.pool_size, self.budget)[0]
        return Herded(trainer, tokens, reward, shortlist, depth)

    def _build_policy(self, **fields: Any) -> SelectorPolicy:
        sizes = {key: self.settings[key] for key in ("layers", "heads", "width", "sequence")}
        return SelectorPolicy(**sizes | fields)

    def _build_update(self) -> Update:
        algorithm = load_part(self.settings["algorithm"], UPDATES, "selector.algorithm", Update)
        update: Update = build_part(algorithm, self.settings)
        return update

    def _load_advantage(self, reward: type[Reward]) -> Any:
        has_gradient = reward.differentiable and self.classifier.differentiable
        advantage = self.settings["advantage"]
        if advantage == "auto":
            advantage = "gradient" if has_gradient else "value"
        if advantage == "gradient" and not has_gradient:
            raise SpotError(
                "selector.advantage=gradient needs a reward and a classifier that are "
                "differentiable in the candidates' weights. Set it to auto or value."
            )
        return load_part(advantage, ADVANTAGES, "selector.advantage")
