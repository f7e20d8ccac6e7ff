"""The names of the files and directories in a workdir."""

FORMAT = 1  # Of results.json.

RESULTS, SECONDS, SPLIT = "results.json", "seconds.json", "split.json"
CHECKPOINTS, HISTORY, TENSORBOARD, MODEL = "checkpoints", "history", "tensorboard", "model"
CANDIDATES, CANDIDATE_FEATURES, PER_CLASS = "candidates.csv", "candidates.npz", "per_class.csv"
TEST_PREDICTIONS, DEMO_ROWS = "test_predictions.csv", "test_rows.parquet"
PAGE, SWEEP_TABLE = "report.html", "sweep.csv"
ARCHIVE, FAILURE, SEARCHES = "set-aside", "failure.json", "searches"


def list_report_files(page: str) -> tuple[str, str, str, str]:
    """The names of a page, of the files with its tables, and of the directory with its figures."""
    stem = page.rpartition(".")[0]
    return page, f"{stem}-tables.md", f"{stem}-tables.tex", f"{stem}-figures"


# A directory with a user's file of such a name is rejected. The job checks `MODEL` separately.
RESERVED_NAMES = (
    *(RESULTS, SECONDS, SPLIT, CHECKPOINTS, HISTORY, TENSORBOARD),
    *(CANDIDATES, CANDIDATE_FEATURES, PER_CLASS, TEST_PREDICTIONS, DEMO_ROWS),
    *(*list_report_files(PAGE), SWEEP_TABLE),
)
