"""Maps side information into the feature space, and rejects a source that is in other units."""

import numpy as np

from spot_jax.core.spaces import Space
from spot_jax.core.types import Rows
from spot_jax.data.side import SOURCES, SideInformation
from spot_jax.errors import SpotError

# Multiples of the training rows' 99th percentile, 99th percentile and 1st percentile.
_MAX_RADIUS, _MAX_EXAMPLE_DISTANCE, _MIN_MAGNITUDE = 2.0, 10.0, 0.25
_MAX_SAMPLE_SIZE = 4096


def map_features(space: Space, x: np.ndarray) -> np.ndarray:
    """Raw features [N, d] in the space. They are not cast first, since they may be float64."""
    return np.asarray(space.rows(Rows.from_raw(x)).x)


def map_to_space(space: Space, side: SideInformation) -> SideInformation:
    """Raw `side` in the space, with no more unlabelled rows than a run uses."""
    x = side.subsample_unlabelled().unlabelled
    candidates, examples = (rows and space.rows(rows) for rows in (side.candidates, side.examples))
    unlabelled = None if x is None else map_features(space, x)
    return SideInformation(unlabelled, candidates, examples, side.transductive)


def check_units(space: Space, training: np.ndarray, side: SideInformation) -> None:
    """Raise `SpotError` if a source's scale is far from that of the training rows [N, k].

    Both are in `space`. The radius is measured about a source's own median, and at its lower
    quartile, so neither a common shift (a style, another domain) nor outliers affect it.
    """
    training = _sample_evenly(training)
    centre = np.median(training, axis=0)
    zero = map_features(space, np.zeros((1, space.feature_width)))[0]
    radius = np.quantile(_compute_distances(training, centre), 0.99)
    magnitude = np.quantile(_compute_distances(training, zero), 0.01)
    for source in SOURCES:
        if (rows := getattr(side, source)) is None:
            continue
        x = rows.unpadded()[0] if isinstance(rows, Rows) else rows
        sample = _sample_evenly(x)
        source_radius = np.quantile(_compute_distances(sample, np.median(sample, axis=0)), 0.25)
        source_magnitude = np.quantile(_compute_distances(sample, zero), 0.75)
        if not np.isfinite(x).all():
            problem = "some rows overflow float32 in the feature space"
        elif source_radius > _MAX_RADIUS * radius:
            problem = f"the rows spread over {source_radius / radius:.3g} times the training range"
        elif source_magnitude < _MIN_MAGNITUDE * magnitude:
            problem = (
                f"the rows have {source_magnitude / magnitude:.2g} times the magnitude of the "
                "smallest training rows"
            )
        elif source == "examples" and (
            (distance := _compute_distances(x, centre).max()) > _MAX_EXAMPLE_DISTANCE * radius
        ):
            problem = f"a row lies at {distance / radius:.3g} times the training range"
        else:
            continue
        raise SpotError(
            f"{source}: {problem}. Convert this source to the units of the training features, "
            "or omit it."
        )


def _sample_evenly(x: np.ndarray) -> np.ndarray:
    return x[:: len(x) // _MAX_SAMPLE_SIZE + 1]


def _compute_distances(x: np.ndarray, point: np.ndarray) -> np.ndarray:
    return np.linalg.norm(x - point.astype(np.float64), axis=1)
