"""The toy task as a custom data set with named classes, some of which tests add later."""

import numpy as np
import pandas as pd
import toy

SETTINGS = {
    "precision": "float32",
    "generator.candidates": 16,
    "episodes.scoring": 1,
    "episodes.reward": 1,
    "selector.steps": 2,
    "selector.layers": 1,
    "selector.width": 8,
    "selector.budget": 8,
    "classifier.name": "discriminant",
}

_task, _unseen = toy.make_task()
NAMES = np.array([f"class {n}" for n in range(_task.num_classes)], object)
NAMES[[1, 20, 21]] = "007", "=SUM(A1)", "é, ü"
SEEN, UNSEEN, ADDED_LATER = NAMES[: toy.NUM_SEEN], NAMES[toy.NUM_SEEN :], NAMES[-2:]
COLUMNS = [f"f{n}" for n in range(toy.WIDTH)]
CLASSES = pd.DataFrame(_task.class_vectors, pd.Index(NAMES, name="label"), list("abcd"))


def _make_frame(x, y):
    return pd.DataFrame(x - 2, columns=COLUMNS).assign(label=NAMES[y])  # Signed features.


_x, _y = _task.rows.unpadded()
ROWS = _make_frame(_x[:300], _y[:300])
TEST = pd.concat(
    [_make_frame(_x[300:], _y[300:]), _make_frame(*_unseen.unpadded())], ignore_index=True
)
TEST.insert(0, "id", [f"t{n}" for n in range(len(TEST))])


def write_tables(directory, rows=ROWS, classes=CLASSES, test=TEST):
    directory.mkdir(parents=True, exist_ok=True)
    rows.to_csv(directory / "features.csv", index=False)
    classes.to_csv(directory / "classes.csv")
    if test is not None:
        test.to_csv(directory / "test.csv", index=False)
    return directory


def make_train_arguments(directory, config="custom", settings=SETTINGS):
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    options = [
        f"--config={config}",
        f"--config.data.dir={directory}",
        f"--workdir={directory / 'run'}",
    ]
    return ["train", *options, *overrides]


def read_output_table(path):
    """Read a table that spot wrote, removing the apostrophes that escape formulas."""
    table = pd.read_csv(path, dtype={"id": str, "label": str, "given_label": str})
    return table.replace(r"^'=", "=", regex=True)


def compute_mean_class_accuracy(predicted, labels, classes):
    """The mean over `classes` of each one's accuracy, in percent."""
    is_correct, labels = np.asarray(predicted) == np.asarray(labels), np.asarray(labels)
    return 100 * np.mean([is_correct[labels == name].mean() for name in classes])
