"""The exported columns of the kept and dropped candidates, synthetic and real."""

from typing import Any

import numpy as np

from spot_jax.core.types import Pool, Rows
from spot_jax.data.dataset import Dataset
from spot_jax.data.side import SOURCES
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.method.trained import Trained
from spot_jax.selection.learned import Learned, build_inputs

Columns = dict[str, Any]


def build_candidate_columns(
    trained: Trained, dataset: Dataset, real_rows: Rows | None
) -> tuple[Columns, Columns]:
    """Table columns for the synthetic candidates and then the side rows, and the arrays to export.

    Args:
      real_rows: embedded rows to export. With None, no real row's features are exported.
    """
    arm = trained.arms["spot"]
    pool = arm.pool
    source = np.zeros(pool.shape, int) if pool.source is None else np.asarray(pool.source)
    is_synthetic = get_valid_mask(pool) & (source >= 0)
    classes, indices = np.nonzero(is_synthetic)
    columns = {
        "label": classes,
        "candidate": indices,
        "score": np.asarray(arm.trial.selection.priority, np.float32)[is_synthetic],
        "kept": np.asarray(arm.keep)[is_synthetic] > 0,
        "source": source[is_synthetic],
    }
    arrays: Columns = {"features": np.asarray(pool.x, np.float16)[is_synthetic]}
    if (tokens := _build_tokens(trained)) is not None:
        arrays["tokens"] = tokens[is_synthetic]
    if trained.side:
        side_columns, side_arrays = _describe_side_rows(trained, dataset, real_rows is not None)
        columns = {key: np.append(x, side_columns[key]) for key, x in columns.items()}
        columns["id"] = [""] * len(classes) + dataset.side_origins["id"].tolist()
        for key, x in arrays.items():
            missing = np.full((len(dataset.side_origins), x.shape[1]), np.nan)
            arrays[key] = np.vstack([x, side_arrays.get(key, missing)], dtype=np.float16)
    elif pool.source is None:
        del columns["source"]
    names = np.array(dataset.class_names, object)
    columns["label"] = names[np.asarray(pool.classes)[columns["label"]]].tolist()
    if real_rows is not None:
        arrays["real_features"] = np.asarray(real_rows.x, np.float16)
        arrays["real_label"] = names[real_rows.y].tolist()
    return columns, arrays


def get_valid_mask(pool: Pool) -> np.ndarray:
    return np.broadcast_to(True if pool.valid is None else pool.valid, pool.shape)


def _describe_side_rows(
    trained: Trained, dataset: Dataset, has_features: bool
) -> tuple[Columns, Columns]:
    """Their `candidate` numbers follow those of their classes' pools."""
    assert trained.side
    side, (classes, scores, is_kept) = dataset.side.subsample_unlabelled(), trained.side.decisions
    parts = {} if side.unlabelled is None else {0: side.unlabelled}
    for index, rows in enumerate((side.candidates, side.examples), 1):
        parts |= {index: np.asarray(rows.x)[rows.y >= dataset.task.num_seen]} if rows else {}
    columns = {
        "label": classes,
        "candidate": trained.arms["spot"].pool.shape[1] + rank_in_class(classes),
        "score": scores,
        "kept": is_kept,
        "source": np.repeat([*parts], [*map(len, parts.values())]) - len(SOURCES),
    }
    if not has_features:
        return columns, {}
    rows = trained.encoding.space.rows(Rows.from_raw(np.vstack([*parts.values()])))
    return columns, {"features": trained.encoding.embed(rows).x}


def _build_tokens(trained: Trained) -> np.ndarray | None:
    """The policy inputs [C, K, F] for `spot`'s pool; NaN for candidates outside the shortlist."""
    choice, pooled = trained.choices.get("trained", trained.choices["spot"]), trained.run.real
    if not (isinstance(choice.selector, Learned) and trained.arms["spot"].pool.x is pooled.pool.x):
        return None
    ((shortlist, policy_inputs),) = build_inputs(
        [(choice.selector, pooled, int(choice.params["count"]))]
    )
    if shortlist is None:
        return np.asarray(policy_inputs, np.float16)
    tokens = np.full((*pooled.pool.shape, policy_inputs.shape[2]), np.nan, np.float16)
    tokens[np.arange(len(shortlist))[:, None], shortlist] = policy_inputs
    return tokens
