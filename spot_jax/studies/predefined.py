"""The ready studies: the paper's ablations, further controls and the replication. No JAX."""

from collections.abc import Iterable, Sequence
from typing import Any

from spot_jax.errors import build_unknown_name_error
from spot_jax.studies.search import LABEL, Changes, grid

STUDY_GENERATOR, STUDY_SEEDS = "wgan", (0, 1, 2)
REPLICATION, REPLICATION_SEEDS = "replication", (0, 1, 2, 3, 4)

_ABLATION: dict[str, dict[str, Sequence[Any]]] = {
    "network": {"selector.name": ("transformer", "gru", "lstm")},
    "algorithm": {"selector.algorithm": ("ppo", "reinforce", "trpo")},
    "clip": {"selector.clip": (0.05, 0.1, 0.15, 0.2, 0.3)},
}
_CONTROLS: dict[str, dict[str, Sequence[Any]]] = {
    "untrained": {"selector.steps": (0,)},
    "margin": {"selector.name": ("margin",)},
    "feedback": {"feedback.steps": (0, 100)},
    "budget": {"selector.budget": (10, 30)},
    "classifier": {"classifier.name": ("softmax", "discriminant", "prototype")},
}
STUDIES = {
    **{name: [factor] for name, factor in (_ABLATION | _CONTROLS).items()},
    "ablation": list(_ABLATION.values()),
    "controls": list(_CONTROLS.values()),
}

# Each step adds to those before it, and None restores the config's value. The reference's softmax
# has no gradient in the candidates' weights, so the classifier changes before the advantage.
_REPLICATION_STEPS: dict[str, Changes] = {
    "paper": {
        "classifier.name": "reference",
        "episodes.reward": 0,
        "selector.advantage": "value",
        "selector.episodes": 1,
        "selector.herding": False,
        "selector.reward": "seen_accuracy",
        "selector.shortlist": 0,
        "selector.tokens": "features",
    },
    "softmax": {"classifier.name": "softmax"},
    "advantage": {"selector.advantage": "gradient"},
    "tokens": {"selector.tokens": "margins"},
    "reward": {"selector.reward": "zero_shot", "selector.advantage": "auto", "episodes.reward": 1},
    "episodes": {"episodes.reward": 3, "selector.episodes": 4},
    "herding": {"selector.herding": True},
    "rule": {"selector.shortlist": 1.5, "selector.herding": None},
    "ensemble": {"classifier.name": "softmax+discriminant+prototype+plain"},
}
# The last step whose policy, like the paper's, is sampled and starts from a fair coin.
_ABLATED_STEP = "episodes"
_FEEDBACK: dict[str, Sequence[Any]] = {"feedback.steps": (100,)}


def one_at_a_time(studies: Iterable[str], recipe: str = "default") -> list[Changes]:
    """The unchanged config and each single change of the named studies; or the replication."""
    points: list[Changes] = []
    for name in studies:
        if name == REPLICATION:
            points += _list_replication_points()
            continue
        if name not in STUDIES:
            raise build_unknown_name_error("study", name, [*STUDIES, REPLICATION])
        points.append({})
        for factor in STUDIES[name]:
            # The paper's recipe has one classifier.
            if not (recipe != "default" and name == "controls" and "classifier.name" in factor):
                points += grid(factor)
    return [point for n, point in enumerate(points) if point not in points[:n]] or [{}]


def _list_replication_points() -> list[Changes]:
    """The steps from the paper's method to the default, and the paper's variants of one step."""
    steps: list[Changes] = []
    variants: list[Changes] = []
    changes: Changes = {}
    for number, (name, step) in enumerate(_REPLICATION_STEPS.items(), 1):
        changes = {key: x for key, x in {**changes, **step}.items() if x is not None}
        steps.append({LABEL: f"{number} {name}", **changes})
        if name == _ABLATED_STEP:
            for factor in (*_ABLATION.values(), _FEEDBACK):
                ((key, values),) = factor.items()
                variants += [{LABEL: f"{number} with {key}={x}", **changes, key: x} for x in values]
    return steps + variants
