"""Conclusions from the scores: whether `spot` beats chance, plain baselines and the controls."""

from collections.abc import Sequence
from typing import NamedTuple

from spot_jax.report.scores import NON_SELECTION_ARMS, TEST, VALIDATION, Scores, get_selector_arm
from spot_jax.report.statistics import ACCURACIES

_ARM_DESCRIPTIONS = {
    "trained": "the trained policy",
    "rule": "the fixed rule",
    "all": "the whole pool",
    "examples": "the run with only the examples",
    "inductive": "the run without side information",
}
_SUBJECTS = {TEST: "The model's", VALIDATION: "In validation, the model's"}


class Verdict(NamedTuple):
    """A verdict as a short label and as a sentence."""

    label: str
    sentence: str


def format_verdict(scores: Scores) -> list[str]:
    """Sentences on the model, on which arm it is, on selection and on side information."""
    sentences, names = evaluate_model(scores), dict(_ARM_DESCRIPTIONS)
    selector_arm = get_selector_arm((*scores.used, *scores.gains))
    if scores.named_selector:
        names[selector_arm] = scores.named_selector
    if set(scores.used) <= names.keys():
        sentences.append(f"spot is {' or '.join(names[arm] for arm in scores.used)}.")
    if scores.named_selector and selector_arm in scores.gains:
        sentences.append(f"The arm {selector_arm} is {scores.named_selector}.")
    sentences.append(evaluate_selection(scores).sentence)
    if "inductive" in scores.gains and scores.used != ["inductive"]:
        sentences.append(_compare_with_controls(scores, "Side information", ["inductive"]).sentence)
    return sentences


def evaluate_model(scores: Scores) -> list[str]:
    """Sentences that compare `spot` with chance and with the best plain baseline."""
    part, sentences = scores.primary_part, []
    titles = scores.get_accuracy_titles(part)
    chance = scores.chance if part == TEST else scores.mean["validation_chance"]
    if chance and "zsl" in titles:
        zsl = scores.mean[part]["spot"]["zsl"]
        is_near = scores.is_near_chance or zsl <= 1.1 * chance
        sentences.append(
            f"{_SUBJECTS[part]} ZSL is {zsl:.1f}, {'near' if is_near else 'above'} chance, "
            f"which is {chance:.3g}."
        )
    keys = [key for key in ("h", "zsl", "seen") if key in titles][:1]
    if baselines := scores.baselines:
        for key in [*keys, *["accuracy"] * scores.is_custom]:
            sentences += _compare_with_best_baseline(baselines, part, key)
        if part == TEST and "h" in baselines.get_accuracy_titles(VALIDATION):
            sentences += _compare_with_best_baseline(baselines, VALIDATION, "h")
    return sentences


def _compare_with_best_baseline(scores: Scores, part: str, key: str) -> list[str]:
    values = {name: x[key] for name, x in scores.mean[part].items() if key in x}
    value = values.pop("spot", None)
    if value is None or not values:
        return []
    best, title = max(values, key=values.__getitem__), ACCURACIES.get(key, "plain accuracy")
    gain, relation = scores.gains[best].get(key), "against"
    if part == TEST and gain and gain.error is not None:
        relation = ("clearly below", "not clearly different from", "clearly above")[gain.sign + 1]
    return [
        f"{_SUBJECTS[part]} {title} is {value:.1f}, {relation} {values[best]:.1f} for the best "
        f"plain baseline, {best}."
    ]


def evaluate_selection(scores: Scores) -> Verdict:
    """Compares `spot` with every control, which is any other way to select from the same rows."""
    if scores.used == ["all"]:
        return Verdict("not used", "No selection was made.")
    if scores.used == ["inductive"]:
        return Verdict("not used", "Validation found no use for the side information.")
    if scores.used == ["examples"]:
        return Verdict("not used", "Validation found no use for the other side information.")
    excluded_arms = {"trained", *NON_SELECTION_ARMS, *["rule"] * (scores.used == ["rule"])}
    return _compare_with_controls(
        scores, "Selection", [arm for arm in scores.gains if arm not in excluded_arms]
    )


def get_verdict_keys(scores: Scores) -> list[str]:
    """The key of the one accuracy that verdicts use: H, or ZSL if H is unknown; else empty."""
    measured = scores.get_accuracy_titles(TEST)
    return ["h"] if "h" in measured else ["zsl"] if "zsl" in measured else []


def format_legend(table_scores: Sequence[Scores]) -> str:
    """Explains the cells of `Scores.build_gain_cells` in a table of `table_scores`."""
    units = dict.fromkeys(
        f"{scores.repeat_unit}s" for scores in table_scores if scores.run_count > 1
    )
    sources = ["classes"] * all(scores.mean["errors"] for scores in table_scores) + list(units)
    text = "spot-arm is spot minus that arm on the same test rows"
    if sources:
        text += (
            ", with the 95% confidence interval and the p of a two-sided t-test, from the "
            f"variation between {' and '.join(sources)}"
        )
    if units:
        text += ". Wins are the runs in which spot is higher"
    if any(scores.is_tie(arm) for scores in table_scores for arm in scores.arms):
        text += ". A tie is an arm that answers just as spot does"
    return f"{text}."


def _compare_with_controls(scores: Scores, subject: str, controls: list[str]) -> Verdict:
    def build_no_verdict(reason: str) -> Verdict:
        return Verdict("no verdict", f"There is no verdict on {subject.lower()}: {reason}.")

    keys = get_verdict_keys(scores)
    if not (keys and controls and all(keys[0] in scores.gains[arm] for arm in controls)):
        return build_no_verdict("that needs test rows of unseen classes")
    if not scores.mean["errors"]:
        return build_no_verdict("these results have no standard errors")
    title, scope = ACCURACIES[keys[0]], f"over {scores.repeat_label}"
    scope = scope if scores.run_count > 1 else "on this seed"

    def format_arms(sign: int) -> str:
        return ", ".join(arm for arm in controls if scores.gains[arm][keys[0]].sign == sign)

    # Near chance, H differs only through the arms' offsets, which shift all classes together.
    if scores.is_near_chance:
        sentence = f"No difference was found from {subject.lower()}: ZSL is near chance."
        return Verdict("no difference", sentence)
    if format_arms(-1):
        sentence = (
            f"{subject} did not help {scope}: {title} is clearly below that of {format_arms(-1)}."
        )
        return Verdict("worse", sentence)
    if format_arms(0):
        qualifier = (
            f", though it is clearly above that of {format_arms(1)}" if format_arms(1) else ""
        )
        source = "" if subject == "Selection" else f" from {subject.lower()}"
        comparison = f"between spot's {title} and that of {format_arms(0)}"
        sentence = f"No difference was found{source} {scope} {comparison}"
        return Verdict("no difference", f"{sentence}{qualifier}.")
    sentence = f"{subject} helped {scope}: {title} is clearly above that of {format_arms(1)}."
    return Verdict("helped", sentence)
