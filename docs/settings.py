"""Writes settings.md from the package's defaults: python docs/settings.py."""

from pathlib import Path

from spot_jax.config import base_config
from spot_jax.config.resolution import flatten

RECIPES = ("default", "paper")
DESCRIPTIONS = {
    "seed": "The seed of every random choice",
    "name": "Set by the config. It picks the generator's settings and names the workdir",
    "recipe": "Set by the config, as in `--config=cub:paper`",
    "precision": "The input type of large matrix products: `float32` or `bfloat16`. `auto` is "
    "`bfloat16` on hardware that has it",
    "keep_training_rows": "Whether the model and `candidates.npz` "
    "[hold real rows](predict.md#training-rows)",
    "embed_images": "Whether the report [holds your images](report.md#images), or links to them",
    "checkpoint_seconds": "The time between checkpoints within a training loop",
    "space": "The [feature space](features.md): `auto`, `root`, `root-standard`, `standard`, "
    "`magnitudes` or `shared`",
    "components": "The maximum number of principal components in the feature space",
    "pool_limit": "Unless `generator.candidates` is given, it is halved, down to 8, until the "
    "unseen classes' candidates together are no more than this",
    "episodes.scoring": "Episodes that choose counts and calibrate; at most 20",
    "episodes.reward": "Episodes that tune the classifier and reward the selector; at most 20. "
    "A third of them choose the policy's checkpoint. With 0, the scoring episodes do both, on "
    "separate seen rows",
    "generator.name": "A [generator](generators.md), several joined by `+`, or your own. The "
    "benchmark configs have `wgan+gaussian`",
    "feedback.steps": "Steps of fine-tuning the generator on a classifier's reward; 0 is off",
    "feedback.learning_rate": "The learning rate of that fine-tuning",
    "selector.name": "A learned one: `transformer`, `gru`, `lstm`. A fixed one: `rule`, `herding`,"
    " `margin`, `random`, `all`, or a [baseline](method.md#selector-baselines). "
    "[Your own](extending.md), `none`, or [`auto`](method.md#when-no-selector-runs)",
    "selector.baselines": "Further selectors, joined by `,` or `+`, as "
    "[arms](method.md#selector-baselines) of the same run",
    "selector.network": "`transformer`, `gru`, `lstm`, or your own Flax module",
    "selector.tokens": "The policy's input: `margins`, `features`, or your own",
    "selector.reward": "`zero_shot`, `seen_accuracy`, or your own",
    "selector.advantage": "`gradient`, `value`, or your own. `auto` is `gradient` if the reward "
    "has one",
    "selector.shortlist": "The policy sees this many times the rule's count, and starts as the "
    "rule. With 0 it sees the whole pool, and starts as a fair coin",
    "selector.herding": "Whether a policy without a shortlist [steers herding](method.md#from-a-"
    "fair-coin), or else is sampled. Unset, only the `paper` recipe samples",
    "selector.fallback": "Whether `spot` gives way to a rule or whole pool that validates clearly "
    "better, and to doing without [side information](side-information.md#the-arms)",
    "selector.episodes": "Episodes rolled out in a round, whatever the number of devices",
    "selector.algorithm": "`ppo`, `reinforce`, `trpo`, or your own",
    "selector.entropy_weight": "The weight of the actions' mean entropy in the objective",
    "selector.budget": "The maximum number of candidates kept per class",
    "selector.steps": "Rounds of rollouts and updates; 0 keeps the untrained policy",
    "selector.patience": "Stop after this many rounds without a new best validation reward, or "
    "smoothed reward if no episode validates, and keep the best weights. Unset means 20 if an "
    "episode validates, and otherwise no early stopping",
    "selector.clip": "PPO's clipping range ε",
    "selector.epochs": "PPO's gradient steps per round",
    "selector.max_kl": "TRPO's bound on the mean KL divergence of an action",
    "selector.learning_rate": "Adam's learning rate. Under TRPO it trains the value head alone",
    "selector.rollouts": "Selections rewarded per episode and round",
    "selector.smoothing": "α of the reward's moving average, for the `value` advantage and the "
    "patience",
    "selector.layers": "The network's number of layers",
    "selector.heads": "The transformer's number of attention heads",
    "selector.width": "The network's width, which must be a multiple of the heads",
    "selector.sequence": "The maximum length of the network's input sequence, in candidates",
    "classifier.name": "`softmax`, `discriminant`, `prototype`, `plain`, several of them joined by "
    "`+`, `reference`, or your own",
    "classifier.shrinkage": "The shrinkage of the covariance that whitens the features",
    "classifier.unseen_share": "The expected share of rows of unseen classes. The offset then aims "
    "at [plain accuracy](predict.md#the-share-of-unseen-classes), and otherwise at H",
    "classifier.steps": "The softmax's number of minibatch gradient steps",
    "classifier.l2": "The L2 penalty on the softmax's weights",
    "classifier.ratio": "The prototype classifier's prior for a seen class over an unseen one. "
    "Unset, it is 30",
    "classifier.vector_noise": "The noise on the prototype classifier's class vectors, in units "
    "of the seen ones' standard deviation. Unset, it is an eighth of the mean distance from a seen "
    "class's vector to the nearest other one",
    "classifier.rescale": "Whether the reference's softmax weighs a class's kept candidates as "
    "much as its whole pool",
    "classifier.epochs": "The number of epochs of the classifier `reference`",
    "classifier.learning_rate": "The learning rate of the classifier `reference`",
}
PAGE_HEADER = """# Settings

`python docs/settings.py` writes this page. [Configs](config.md) says how to change a setting. Other
keys are under [generators](generators.md#settings), [benchmarks](data.md) and
[your own data](own-data.md#settings). An empty `paper` cell equals the default, and a dash
marks a key that the recipe lacks.
"""


def format_cell(settings, key):
    if key not in settings:
        return "–"
    return {"None": "unset", "True": "true", "False": "false"}.get(
        str(settings[key]), settings[key]
    )


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def format_settings_table():
    recipes = [dict(flatten(base_config("", recipe).to_dict())) for recipe in RECIPES]
    keys = {key for settings in recipes for key in settings if not key.startswith("generator.")}
    assert keys | {"generator.name"} == DESCRIPTIONS.keys(), keys ^ DESCRIPTIONS.keys()
    rows = []
    for key, description in DESCRIPTIONS.items():
        default, paper = (format_cell(settings, key) for settings in recipes)
        rows.append([f"`{key}`", default, "" if paper == default else paper, description])
    return format_table(["Key", "Default", "`paper`", "Meaning"], rows)


def render_page():
    return f"{PAGE_HEADER}\n{format_settings_table()}"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page(), "utf-8")
