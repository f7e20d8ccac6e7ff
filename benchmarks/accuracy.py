"""Runs the accuracy experiments of docs/results.md that are not plain `spot` commands."""

from pathlib import Path

from spot_jax import environment

environment.prepare()

from experiments.class_statistics import measure_class_statistics
from experiments.fault_diagnosis import measure_fault_diagnosis
from experiments.plain_baselines import measure_simulated_tasks, measure_table
from experiments.rejection import measure_rejection
from experiments.reward_bias import measure_reward_bias
from experiments.side_information import measure_text_gain, measure_unlabelled_gain
from harness import CheckParser, parse_integers


def main() -> None:
    parser = CheckParser(__doc__)
    reward = parser.add_check("reward", measure_reward_bias, has_overrides=True)
    unlabelled = parser.add_check("unlabelled", measure_unlabelled_gain, has_overrides=True)
    texts = parser.add_check("texts", measure_text_gain, has_overrides=True)
    rejection = parser.add_check("rejection", measure_rejection)
    faults = parser.add_check("measurements", measure_fault_diagnosis, has_overrides=True)
    simulated = parser.add_check("simulated", measure_simulated_tasks, has_overrides=True)
    simulated.add_argument("--first", type=int, default=0, help="the first task's index")
    simulated.add_argument("--count", type=int, default=30)
    table = parser.add_check("table", measure_table, has_overrides=True)
    table.add_argument("--unseen", type=int, required=True, help="the number of unseen classes")
    table.add_argument("--rows", type=int, required=True, help="training rows a seen class")
    table.add_argument("--examples", type=parse_integers, default=[], help="of an unseen class")
    statistics = parser.add_check("statistics", measure_class_statistics, has_overrides=True)
    statistics.add_argument("data", help="a config's name, or a directory of tables")
    for check in (simulated, table, statistics):
        check.add_argument("--seeds", type=parse_integers, default="0,1,2,3,4")
    for check, config in (
        (reward, "cub"),
        (unlabelled, "custom"),
        (texts, "custom"),
    ):
        check.add_argument("--config", default=config)
        check.add_argument("--seeds", type=parse_integers, default="0,1,2")
    for check in (unlabelled, texts):
        check.add_argument("--cases", help="comma-separated names (default: all)")
    for check in (texts, rejection, table):
        check.add_argument("directory", type=Path)
    unlabelled.add_argument("--foreign", help="a config whose training rows are of no known class")
    unlabelled.add_argument("--splits", action="store_true", help="a random class split per seed")
    rejection.add_argument("--splits", type=int, default=10)
    faults.add_argument("--splits", type=int, default=12)
    faults.add_argument("--scaled", action="store_true", help="a sensor and an attribute x 1,000")
    parser.run_check()


if __name__ == "__main__":
    main()
