"""k-means, on the host, for the small tables of class vectors."""

import numpy as np
import scipy  # Its submodules load on first use.


def fit_kmeans(points: np.ndarray, max_clusters: int) -> np.ndarray:
    """Returns consecutive cluster labels [N] for `points` [N, d]. Empty clusters are dropped.

    The k-means++ centres are drawn here, from a fixed seed, so that they do not depend on the
    release of scikit-learn and never outnumber the distinct points.
    """
    from sklearn.cluster import KMeans  # Slow to import.

    rng, centres = np.random.default_rng(0), points[:1]
    distances = scipy.spatial.distance.cdist(points, centres, "sqeuclidean")[:, 0]
    while len(centres) < max_clusters and distances.any():
        centres = np.vstack(
            [centres, points[rng.choice(len(points), p=distances / distances.sum())]]
        )
        distances = np.minimum(
            distances, scipy.spatial.distance.cdist(points, centres[-1:], "sqeuclidean")[:, 0]
        )
    kmeans = KMeans(len(centres), init=centres, tol=0).fit(points.astype(np.float64))
    return np.unique(kmeans.labels_, return_inverse=True)[1].astype(np.int32)
