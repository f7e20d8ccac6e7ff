"""The scores of a run or of its repeats, and the table rows built from them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spot_jax.config.parts import NETWORKS
from spot_jax.report.markup import Cell, Number
from spot_jax.report.statistics import (
    ACCURACIES,
    Gain,
    Gains,
    compute_arm_gains,
    compute_mean_and_std,
)

Results = Mapping[str, Any]

TEST, VALIDATION, BASELINES = "arms", "validation", "baselines"
PART_LABELS = {TEST: "test", VALIDATION: "validation"}
_AVERAGED_KEYS = (TEST, VALIDATION, "count_search", "errors", "chance", "validation_chance")
NON_SELECTION_ARMS = frozenset({"inductive", "nearest"})
_STANDARD_SELECTORS = ("", "auto", "none", "all", "rule", *NETWORKS)


def get_selector_arm(arm_names: Collection[str]) -> str:
    """The selector's own arm among `arm_names`. A fixed selector replaces the arm "rule"."""
    return "trained" if "trained" in arm_names else "rule"


@dataclass(frozen=True)
class Scores:
    """Means and standard deviations over runs, under the keys of `results.json`.

    Attributes:
      used: the arms that `spot` resolved to in any run; "unknown" for some older results.
      run_count, repeat_unit: the number of runs, and whether each is a "seed" or a "split".
      is_custom: whether the data is user-supplied, in which case tables add plain accuracy.
      named_selector: the selector's name, unless it is a built-in policy or the rule.
      baselines: the scores with `spot` and the plain baselines as the arms, if the runs have any.
    """

    mean: dict[str, Any]
    std: dict[str, Any]
    gains: Gains
    used: list[str]
    protocol: str
    run_count: int
    repeat_unit: str
    is_custom: bool = False
    named_selector: str | None = None
    baselines: Scores | None = None

    @classmethod
    def from_runs(cls, runs: Sequence[Results], repeat_unit: str = "seed") -> Scores:
        """Aggregates `results.json` contents. A single run over class splits counts per split."""
        if len(runs) == 1 and runs[0].get("splits"):
            return cls.from_runs(list(runs[0]["splits"].values()), "split")
        mean, std = compute_mean_and_std(
            [{k: run.get(k) or {} for k in _AVERAGED_KEYS} for run in runs]
        )
        used = list(dict.fromkeys(arm for run in runs for arm in _list_used_arms(run)))
        protocol = runs[0].get("protocol") or "inductive"
        config, gains = runs[0].get("config") or {}, compute_arm_gains(runs)
        is_custom = config.get("name") == "custom"
        selector = (config.get("selector") or {}).get("name") or ""
        is_named = protocol == "inductive" and selector not in _STANDARD_SELECTORS
        named_selector = selector if is_named else None
        scores = cls(
            mean, std, gains, used, protocol, len(runs), repeat_unit, is_custom, named_selector
        )
        if not all(run.get(BASELINES) for run in runs):
            return scores
        baselines = cls.from_runs(list(map(_convert_baselines_to_arms, runs)), repeat_unit)
        return replace(scores, baselines=baselines)

    @property
    def primary_part(self) -> str:
        """`TEST` if there are test scores, else `VALIDATION`."""
        return TEST if self.get_accuracy_titles(TEST) else VALIDATION

    @property
    def chance(self) -> float | None:
        return self.mean.get("chance") or None

    @property
    def is_near_chance(self) -> bool:
        """Whether ZSL is at most chance + max(2 standard errors, chance / 10)."""
        zsl, error = (self.mean[key].get("spot", {}).get("zsl") for key in (TEST, "errors"))
        if zsl is None or self.chance is None:
            return False
        return bool(zsl <= self.chance + max(2 * (error or 0), self.chance / 10))

    @property
    def arms(self) -> list[str]:
        """The arms to display. Without selection, arms that equal `spot` are omitted."""
        arms = self.mean[TEST] or self.mean[VALIDATION]
        selections = [arms[name] for name in arms if name not in NON_SELECTION_ARMS]
        if self.used == ["all"] and all(selection == selections[0] for selection in selections):
            return [name for name in arms if name == "spot" or arms[name] != selections[0]]
        return list(arms)

    @property
    def repeat_label(self) -> str:
        return f"{self.run_count} {self.repeat_unit}{'s' * (self.run_count > 1)}"

    def get_accuracy_titles(self, part: str) -> dict[str, str]:
        """The titles of the accuracies measured on `part`, by key."""
        measured = self.mean[part].get("spot", {})
        return {key: title for key, title in ACCURACIES.items() if key in measured}

    def get_number(self, part: str, arm: str, key: str) -> Number:
        mean, std = (statistic[part].get(arm, {}).get(key) for statistic in (self.mean, self.std))
        return Number(mean, std)

    def is_tie(self, arm: str) -> bool:
        """Whether `arm` has exactly the test scores of `spot` in every run."""
        gains = self.gains.get(arm, {}).values()
        return bool(gains) and not any(gain.mean or gain.spread or gain.error for gain in gains)

    def build_row(self, arm: str, part: str, keys: Iterable[str] = ACCURACIES) -> dict[str, Cell]:
        """An arm's kept count and accuracies, by column title."""
        cells = self.build_count_cells(arm)
        return cells | {ACCURACIES[key]: self.get_number(part, arm, key) for key in keys}

    def build_count_cells(self, arm: str) -> dict[str, Cell]:
        """An arm's rows for each unseen class. With side information, some of them are real."""
        has_real_rows = "real_per_class" in self.mean[TEST].get("spot", {})
        counts = {
            title: self.get_number(TEST, arm, f"{title}_per_class").value
            for title in (("synthetic", "real") if has_real_rows else ("kept",))
        }
        return {title: Number(x and round(x, 1), format_spec="g") for title, x in counts.items()}

    def build_ausuc_cell(self, arm: str) -> dict[str, Cell]:
        return {"AUSUC": self.get_number(TEST, arm, "ausuc")}

    def build_gain_cells(self, arm: str, keys: Iterable[str] = ("zsl", "h")) -> dict[str, Cell]:
        """`spot` minus `arm` on the test rows, with its confidence interval and p-value."""
        cells: dict[str, Cell] = {}
        for key in keys:
            if gain := self.gains.get(arm, {}).get(key):
                title = ACCURACIES[key]
                cells[f"spot-arm {title}"] = "tie" if self.is_tie(arm) else format_gain(gain)
                cells[f"p {title}"] = format_p_value(gain)
                if self.run_count > 1:
                    cells[f"{title} wins"] = Number(gain.wins, format_spec="d")
        return cells

    def build_rows(self, part: str, compared_keys: Sequence[str] = ()) -> list[dict[str, Cell]]:
        """One row per arm, with `spot`'s gains in the accuracies `compared_keys`."""
        has_plain_accuracy = self.is_custom and "accuracy" in self.mean[part].get("spot", {})
        return [
            {"arm": arm, **self.build_row(arm, part)}
            | ({"accuracy": self.get_number(part, arm, "accuracy")} if has_plain_accuracy else {})
            | self.build_gain_cells(arm, compared_keys)
            for arm in self.arms
        ]

    def build_baseline_rows(
        self, part: str, compared_keys: Sequence[str] = ()
    ) -> list[dict[str, Cell]]:
        """`build_rows` for the plain baselines, which keep no candidates."""
        rows = self.baselines.build_rows(part, compared_keys) if self.baselines else []
        counts = dict.fromkeys(self.build_count_cells("spot"), "")
        return [{"arm": "", **counts} | row | counts for row in rows if row["arm"] != "spot"]


def format_gain(gain: Gain) -> Number:
    return Number(gain.mean, format_spec="+z.1f", margin=gain.margin)


def format_p_value(gain: Gain) -> Number:
    if gain.p is not None and gain.p < 1e-3:
        return Number(1e-3, format_spec=".3f", prefix="<")
    return Number(gain.p, format_spec=".3f")


def _convert_baselines_to_arms(run: Results) -> Results:
    baselines = run[BASELINES]
    return {
        "config": run.get("config"),
        "errors": run.get("errors"),
        TEST: {"spot": run[TEST]["spot"]} | baselines,
        VALIDATION: {"spot": run[VALIDATION]["spot"]}
        | {name: x.get(VALIDATION) or {} for name, x in baselines.items()},
        "differences": {name: x.get("differences") or {} for name, x in baselines.items()},
        "selector": {"used": "trained"},
    }


def _list_used_arms(run: Results) -> list[str]:
    if used := (run.get("selector") or {}).get("used"):
        return list(used.split("+"))
    arms = run.get(TEST) or {}
    spot_count, pool_count = (arms.get(name, {}).get("kept_per_class") for name in ("spot", "all"))
    return ["all" if spot_count and spot_count == pool_count else "unknown"]
