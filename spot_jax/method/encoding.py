"""The map from raw features to the classifier's input, in training and in a stored model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.ensemble import is_ensemble
from spot_jax.core.device_arrays import download, upload
from spot_jax.core.linear import whiten_rows
from spot_jax.core.mapping import map_portable, map_runs
from spot_jax.core.spaces import Space
from spot_jax.core.types import Key, Params, Pool, Rows, Task
from spot_jax.generators.base import Generator, run_sampler


class Encoding(NamedTuple):
    """The space, then the generator's refiner, and then the classifier's embedding."""

    space: Space
    generator: Generator
    generator_params: Params
    classifier: Classifier
    embedding: Params

    def fit_embedding(self, task: Task) -> Params:
        """The classifier's embedding, for a task in the space."""
        task = task.replace(rows=self.refine(task.rows))
        return self.classifier.fit_embedding(
            task if is_ensemble(self.classifier) else download(task)
        )

    def embed[Part: (Rows, Pool)](self, part: Part) -> Part:
        """Rows or candidates that are already in the space, on the host."""
        return self.classifier.embed(self.embedding, download(self.refine(part)))

    def refine[Part: (Rows, Pool)](self, part: Part) -> Part:
        if not self.generator.has_refiner:
            return part
        x = np.asarray(part.x)
        refined = self.generator.refine(self.generator_params, x.reshape(-1, x.shape[-1]))
        return part.replace(x=np.asarray(refined).reshape(*x.shape[:-1], -1))


def embed_parts(requests: Sequence[tuple[Encoding, Any]]) -> list[Any]:
    """`Encoding.embed` of `Rows` or `Pool`s, with the results on the devices.

    A refiner, and any embedding other than the ensemble's, runs on the host.
    """
    is_whitened = [is_ensemble(x.classifier) for x, _ in requests]
    calls = (
        partial(whiten_rows, encoding.refine(part).x, encoding.embedding["whitening"])
        for (encoding, part), flag in zip(requests, is_whitened, strict=True)
        if flag
    )
    whitened = iter(map_portable(calls, keep_on_device=True))
    return [
        part.replace(x=next(whitened) if flag else upload(encoding.embed(part).x))
        for (encoding, part), flag in zip(requests, is_whitened, strict=True)
    ]


def sample_pools(requests: Sequence[tuple[Encoding, Key, Task, np.ndarray]]) -> list[Pool]:
    """Embedded candidates for the given classes of each task, which is in the encoding's space."""
    # A pool without classes gets one all-zero class, whose embedding determines its width.
    samplers = (
        x.generator.build_sampler(x.generator_params, key, task, classes) if len(classes) else None
        for x, key, task, classes in requests
    )
    calls = [sampler and partial(run_sampler, sampler) for sampler in samplers]
    samples = iter(map_runs(filter(None, calls), keep_on_device=True, vectorize=False))
    pools = []
    for call, (encoding, _, task, classes) in zip(calls, requests, strict=True):
        sources = encoding.generator.sources
        x = next(samples) if call else np.zeros((1, len(sources), task.rows.x.shape[1]), np.float32)
        source = np.tile(sources, (len(classes), 1)) if sources.any() else None
        pools.append((encoding, Pool(x, classes, source)))
    return [
        pool if len(pool.classes) else pool.replace(x=np.asarray(pool.x)[:0])
        for pool in embed_parts(pools)
    ]
