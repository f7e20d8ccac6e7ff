"""A model's predictions, as table columns."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from spot_jax.data.table import Table
from spot_jax.environment import count_usable_cores
from spot_jax.model.base import Model


def stream_top_classes(
    model: Model, batches: Iterable[Table], top: int, unseen_only: bool, reject: float | None
) -> Iterator[dict[str, Any]]:
    """Yields `predict_top_classes` of each batch, in order.

    Runs one batch per core, because BLAS threads would parallelise only half of the work.
    """
    worker_count = min(count_usable_cores(), 8)
    futures: deque[Future[dict[str, Any]]] = deque()
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(worker_count) as pool:
        for batch in batches:
            futures.append(pool.submit(predict_top_classes, model, batch, top, unseen_only, reject))
            if len(futures) > worker_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


def predict_top_classes(
    model: Model,
    rows: Table,
    top: int = 3,
    unseen_only: bool = False,
    reject: float | None = None,
    embedded: Iterable[np.ndarray] | None = None,
) -> dict[str, Any]:
    """Columns of each row's id, its `top` classes and their probabilities, and any input label.

    With `reject`, adds the familiarity, and the first label is empty below the threshold.
    `embedded` are the blocks of `Model.stream_embedded`, if the caller has computed them.
    """
    names = np.array(model.card.class_names[model.card.num_seen if unseen_only else 0 :], object)
    chunks, familiarity_chunks = [], []
    for x in embedded or model.stream_embedded(rows.x):
        chunks.append(
            _find_top_k(special.softmax(model.compute_scores(x, unseen_only), axis=1), top)
        )
        familiarity_chunks += [model.compute_familiarity(x)] if reject else []
    classes, probs = (np.concatenate(parts).T for parts in zip(*chunks, strict=True))
    columns: dict[str, Any] = {"id": rows.ids}
    for rank, (class_indices, prob) in enumerate(zip(classes, probs, strict=True), 1):
        suffix = f"_{rank}" if rank > 1 else ""
        columns |= {f"label{suffix}": names[class_indices].tolist(), f"probability{suffix}": prob}
    if reject:
        columns["familiarity"] = np.concatenate(familiarity_chunks)
        is_known = columns["familiarity"] >= model.compute_threshold(reject, unseen_only)
        top_names: np.ndarray = names[classes[0]]
        labels: np.ndarray = np.where(is_known, top_names, "")
        columns["label"] = labels.tolist()
    return columns if rows.labels is None else columns | {"given_label": rows.labels}


def _find_top_k(probs: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """The top class indices [N, top] and their probabilities, by one argmax pass per rank."""
    rows, classes, remaining = np.arange(len(probs)), [], probs.copy()
    for _ in range(min(top, probs.shape[1])):
        classes.append(remaining.argmax(axis=1))
        remaining[rows, classes[-1]] = -1
    indices = np.stack(classes, axis=1)
    return indices, np.take_along_axis(probs, indices, axis=1).astype(np.float32)
