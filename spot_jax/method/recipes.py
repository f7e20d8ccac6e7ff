"""From a run's settings to the components of the algorithm."""

import math
from dataclasses import dataclass

from ml_collections import FrozenConfigDict

from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.ensemble import LinearEnsemble
from spot_jax.classifiers.gate import EntropyGate
from spot_jax.classifiers.linear import Discriminant, Linear
from spot_jax.classifiers.prototype import Prototype
from spot_jax.classifiers.reference import ReferenceSoftmax
from spot_jax.classifiers.softmax import Softmax
from spot_jax.config.defaults import OMITTED_SELECTOR_DEFAULTS
from spot_jax.config.generator_choice import apply_pool_limit
from spot_jax.config.parts import NETWORKS, list_baselines
from spot_jax.errors import SpotError
from spot_jax.generators import Generator, build_generator
from spot_jax.generators.feedback import Feedback
from spot_jax.method.parts import build_part, load_part
from spot_jax.method.selectors import FIXED_SELECTORS, SelectorBuilder
from spot_jax.selection.base import Selector, list_candidate_counts
from spot_jax.selection.learned import Learned
from spot_jax.selection.training import Trainer

MIN_MAX, IDENTITY = "min-max", "identity"  # Feature spaces without principal components.
_CLASSIFIERS = {
    "softmax": Softmax,
    "discriminant": Discriminant,
    "prototype": Prototype,
    "reference": ReferenceSoftmax,
}


@dataclass(frozen=True)
class Recipe:
    """The parts of a run.

    Attributes:
      episodes: the numbers of scoring and of reward episodes.
      space, components: "auto", a kind of space, `MIN_MAX` or `IDENTITY`; and its maximum width.
      selector: None if the full pool is kept.
      controls: the built-in fixed selectors that it is compared with, by their arms' names.
      baselines: the arms that `selector.baselines` adds, of which some may be in `controls`.
      counts: per class, among which the scoring episodes choose for a fixed selector.
      rank_depth: how many candidates of a class herding ranks.
      budget: the maximum number of kept candidates per class, if less than the pool size.
      fallback: whether the rule or the full pool replaces `spot` if it validates clearly better.
      side_trainer, side_arm: how a policy learns to select side information, and the arm to use.
      unseen_share: the expected fraction of unseen rows. If set, offsets maximise accuracy, not H.
      has_surrogate_rows: whether the training rows were sampled from a model's class statistics.
    """

    episodes: tuple[int, int]
    space: str
    components: int
    generator: Generator
    feedback: Feedback
    selector: Selector | None
    controls: dict[str, Selector]
    baselines: dict[str, Selector]
    counts: tuple[int, ...]
    rank_depth: int
    budget: int | None
    fallback: bool
    classifier: Classifier
    side_trainer: Trainer | None
    side_arm: str
    unseen_share: float | None
    has_surrogate_rows: bool = False

    @property
    def rewards_seen_classes(self) -> bool:
        return any(x.reward.on_seen_classes for x in self.learned_selectors)

    @property
    def learned_selectors(self) -> list[Learned]:
        return [x for x in (self.selector, *self.baselines.values()) if isinstance(x, Learned)]


def build_recipe(config: FrozenConfigDict, dtype: str, num_unseen: int = 1) -> Recipe:
    """The parts that resolved settings describe, with large products in `dtype`.

    For a plug-in, `config` may hold either its name or the object itself.
    """
    sized = apply_pool_limit(config.generator.to_dict(), config.pool_limit, num_unseen)
    generator, settings = build_generator(sized, dtype), config.selector
    if config.feedback.steps and not generator.makes_later_classes:
        raise SpotError(
            f"feedback.steps={config.feedback.steps} needs a generator written in JAX. Set it to 0."
        )
    pool_size, is_paper = generator.pool_size, config.recipe == "paper"
    budget = settings.budget if (settings.budget or pool_size) < pool_size else None
    counts = list_candidate_counts(pool_size, budget)
    classifier = _build_classifier(config.classifier, generator, dtype, num_unseen)
    builder = SelectorBuilder(
        OMITTED_SELECTOR_DEFAULTS | {"herding": not is_paper} | settings.to_dict(),
        *(generator, classifier, config.episodes.reward, budget),
    )
    selector = None
    if settings.name not in ("none", "auto", "all"):
        selector = builder.build_selector(settings.name, network=settings.get("network"))
    entries = dict(list_baselines(settings))
    baselines = {arm: builder.build_selector(x, "selector.baselines") for arm, x in entries.items()}
    controls = {name: builder.build_selector(name) for name in ("rule", "random", "herding")}
    controls |= {arm: x for arm, x in baselines.items() if entries[arm] in FIXED_SELECTORS}
    is_learned = settings.name in ("auto", *NETWORKS)
    side_network = settings.name if settings.name in NETWORKS else "transformer"
    return Recipe(
        episodes=(config.episodes.scoring, config.episodes.reward),
        space=MIN_MAX if is_paper else config.space,
        components=0 if is_paper else config.components,
        generator=generator,
        feedback=Feedback(**config.feedback),
        selector=selector,
        controls=controls,
        baselines=baselines,
        counts=counts,
        rank_depth=math.ceil(counts[0] * max(settings.shortlist, 1)),
        budget=budget,
        fallback=settings.fallback,
        classifier=EntropyGate(dtype=dtype, inner=classifier) if generator.gated else classifier,
        unseen_share=config.classifier.unseen_share,
        side_trainer=builder.build_side_trainer(side_network) if is_learned else None,
        side_arm="trained" if is_learned else "all" if settings.name in ("none", "all") else "rule",
    )


def _build_classifier(
    settings: FrozenConfigDict, generator: Generator, dtype: str, num_unseen: int
) -> Classifier:
    """Linear classifiers form an ensemble. Any other must be the only one in `settings.name`."""
    names = settings.name.split("+") if isinstance(settings.name, str) else settings.name
    sizes = {
        "candidates": generator.candidates,
        "zsl_candidates": generator.zsl_candidates or generator.candidates,
    }
    members = {}
    for position, name in enumerate(names, 1):
        if name == "plain":
            continue
        member_class = load_part(name, _CLASSIFIERS, "classifier.name", Classifier)
        member = build_part(member_class, dict(settings) | sizes, dtype=dtype)
        if not isinstance(member, Linear):
            if len(names) > 1:
                raise SpotError(
                    f"classifier.name can combine only Linear classifiers, and {name} is not one. "
                    "Use it as the only classifier, or remove it."
                )
            return member
        members[name if name in _CLASSIFIERS else f"outside-{position}"] = member
    has_plain = "plain" in names and not generator.has_refiner  # They take unrefined rows.
    if not (members or has_plain):
        raise SpotError(
            "classifier.name=plain needs a generator that does not refine the features. Add "
            "another classifier, as in discriminant+plain."
        )
    weights = dict.fromkeys(members, 1.0)
    return LinearEnsemble(dtype, members, weights, settings.shrinkage, num_unseen, has_plain)
