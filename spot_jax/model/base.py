"""A trained model, from raw features to class probabilities. Imports no part of the runner."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import FrozenConfigDict

from spot_jax.classifiers.base import SCORE_BLOCK_ROWS, Classifier
from spot_jax.classifiers.ensemble import LinearEnsemble
from spot_jax.classifiers.familiarity import build_familiarity_scorer, compute_reject_threshold
from spot_jax.classifiers.offset import Offset
from spot_jax.config.plugins import is_plugin
from spot_jax.core.linear import split_row_blocks
from spot_jax.core.spaces import Space
from spot_jax.core.types import Params, Rows, Task
from spot_jax.data.table import ExpectedColumns
from spot_jax.data.tables.encoder_record import EncoderRecord
from spot_jax.errors import SpotError
from spot_jax.model.plugins import PluginCode

if TYPE_CHECKING:
    from spot_jax.method.encoding import Encoding
    from spot_jax.method.recipes import Recipe


@dataclass(frozen=True)
class Card:
    """The model's metadata, as stored in `model.json`.

    Attributes:
      class_names: the seen classes first.
      numbered: whether the labels were passed to the estimator as integers.
      keys: the names of the label, id and group columns in training.
      encoders: under "features" and "classes", the encoder records from `spot extract`.
      settings: the run's resolved settings, without `data.*`.
      validated: whether the run had validation episodes.
      selection: the method (`used`: "trained", "rule" or "all"), the maximum number of candidates
        kept per class (`count`), and `warnings` to log when selecting again.
      offset: the calibration offset that aims at H. It is subtracted from seen classes' scores.
      gated, makes_later_classes: the generator's properties of the same names.
      needs_code: whether a plug-in generator refines the features.
    """

    class_names: list[str]
    num_seen: int
    numbered: bool
    feature_columns: list[str] | None
    vector_columns: list[str] | None
    keys: list[str]
    encoders: dict[str, EncoderRecord]
    settings: dict[str, Any]
    dtype: str
    validated: bool
    selection: dict[str, Any]
    offset: float
    gated: bool
    makes_later_classes: bool
    needs_code: bool


@dataclass(frozen=True)
class Model:
    """The `spot` arm of a run.

    Attributes:
      weights: what prediction needs: "space", "embedding", "tuning", "classifier", the raw
        "class_vectors", and "generator" if it refines the features. Rejection and `unseen_share`
        use the class "means" and the validation episodes' "summary", which may be empty.
      training: what retraining also needs: the projected "rows" or their "statistics", the
        selector's "policy", any "descriptions" and "side", and the "generator" if it is not in
        `weights`. None if not loaded.
      code: the plug-ins that the user has provided, by config group: "generator", "classifier" or
        "selector".
    """

    card: Card
    weights: Params
    training: Params | None = None
    code: dict[str, PluginCode] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Omits cached properties, so that scikit-learn can pickle a model for its workers."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @cached_property
    def recipe(self) -> Recipe:
        from spot_jax.method.recipes import build_recipe
        from spot_jax.model.plugin_stubs import replace_plugin_names

        card = self.card
        if card.needs_code:
            self.require_code("Its generator refines the features")
        if is_plugin(card.settings["classifier"]["name"]):
            self.require_code("Its classifier is from outside the package", "classifier")
        settings = FrozenConfigDict(replace_plugin_names(card.settings, self.code, card.gated))
        return build_recipe(settings, card.dtype, len(card.class_names) - card.num_seen)

    @cached_property
    def classifier(self) -> Classifier:
        return self.recipe.classifier.tuned(self.weights["tuning"])

    @cached_property
    def scorer(self) -> Classifier:
        """The classifier for inference. Linear weights are scored without building the recipe."""
        uses_plugin = self.card.needs_code or is_plugin(self.card.settings["classifier"]["name"])
        if not uses_plugin and {"kernel", "members"} <= self.weights["classifier"].keys():
            return LinearEnsemble(self.card.dtype, {}, {}, 0.0)
        return self.classifier

    @property
    def labels(self) -> np.ndarray:
        """The classes [C] as the user gave them: integers, or else strings as objects."""
        labels = np.array(self.card.class_names, object)
        return labels.astype(np.int64) if self.card.numbered else labels

    @property
    def unseen_share(self) -> float | None:
        return self.card.settings["classifier"]["unseen_share"]

    @cached_property
    def offset(self) -> float:
        if self.unseen_share is None:  # Such a model may have no summary.
            return self.card.offset
        offset = Offset(self.card.offset, self.weights["summary"]["curve"])
        return offset.compute_value(self.unseen_share)

    @cached_property
    def space(self) -> Space:
        return Space(**self.weights["space"])

    @property
    def encoding(self) -> Encoding:
        from spot_jax.method.encoding import Encoding

        params = ((self.training or {}) | self.weights).get("generator", {})
        return Encoding(
            self.space, self.recipe.generator, params, self.classifier, self.weights["embedding"]
        )

    @property
    def expected_features(self) -> ExpectedColumns:
        return self.card.feature_columns or self.space.feature_width

    @property
    def expected_vectors(self) -> ExpectedColumns:
        return self.card.vector_columns or self.space.vector_width

    def require_code(self, reason: str, part: str = "generator") -> None:
        """Raises unless the user provided the plug-in for `part`. Stored names are never loaded."""
        if not self.code.get(part):
            raise SpotError(
                f"{reason}, so this model needs the code of {self.card.settings[part]['name']}. "
                f"Name it again, with --{part}=FILE.py:NAME or load(..., {part}=...)."
            )

    def with_unseen_share(self, unseen_share: float | None) -> Model:
        """A copy whose offset maximises accuracy at that unseen fraction, or H if it is None."""
        if unseen_share is not None:
            if not (isinstance(unseen_share, numbers.Real) and 0 <= unseen_share <= 1):
                raise SpotError(f"unseen_share must be from 0 to 1, not {unseen_share}.")
            self._require_summary("unseen_share")
            unseen_share = float(unseen_share)
        settings = self.card.settings
        settings = settings | {
            "classifier": settings["classifier"] | {"unseen_share": unseen_share}
        }
        return replace(self, card=replace(self.card, settings=settings))

    def compute_threshold(self, reject: float, unseen_only: bool) -> float:
        """The familiarity below which the fraction `reject` of known classes' rows falls."""
        if not (isinstance(reject, numbers.Real) and 0 < reject < 1):
            raise SpotError(f"reject must be a fraction above 0 and below 1, not {reject}.")
        self._require_summary("Rejection")
        if (unseen_share := 1.0 if unseen_only else self.unseen_share) is None:
            unseen_share = 1 - self.card.num_seen / len(self.card.class_names)
        return compute_reject_threshold(
            self.weights["summary"]["familiarity"], reject, unseen_share
        )

    def stream_embedded(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the classifier's embeddings of raw features x [N, d], one block at a time."""
        for block in split_row_blocks(x, SCORE_BLOCK_ROWS):
            rows = self.space.rows(Rows.from_raw(block))
            if "generator" in self.weights:  # Padded, so that the refiner compiles once.
                rows = self.encoding.embed(Rows.of(*rows.unpadded(), SCORE_BLOCK_ROWS))
            else:
                rows = self.scorer.embed(self.weights["embedding"], rows)
            yield np.asarray(rows.x)[: len(block)]

    def compute_scores(self, embedded: np.ndarray, unseen_only: bool) -> np.ndarray:
        """Calibrated scores [n, classes] of a block, or ZSL scores [n, unseen] if `unseen_only`."""
        if unseen_only and self.card.num_seen == len(self.card.class_names):
            raise SpotError(
                "unseen_only needs unseen classes, but every class of this model has training "
                "rows. Add classes first, or predict among all classes."
            )
        params = self.weights["classifier"]
        ((generalised, zsl),) = self.scorer.stream_scores(params, self._task, embedded)
        scores = np.array(zsl if unseen_only else generalised, np.float64)
        if not unseen_only:
            scores[:, : self.card.num_seen] -= self.offset
        if not np.isfinite(scores).all():
            raise SpotError("Some features are too large to score. Scale them as in training.")
        return scores

    def compute_familiarity(self, embedded: np.ndarray) -> np.ndarray:
        if "means" not in self.weights:
            self._require_summary("Familiarity")
        return self._familiarity_fn(embedded)

    def _require_summary(self, purpose: str) -> None:
        if not self.weights["summary"]:
            reason = (
                "An earlier release made this model, and did not keep them. Train it again."
                if self.card.validated
                else "This model had too few seen classes for any."
            )
            raise SpotError(f"{purpose} needs the outcomes of validation episodes. {reason}")

    @cached_property
    def _familiarity_fn(self) -> Callable[[np.ndarray], np.ndarray]:
        return build_familiarity_scorer(self.weights["means"], self.weights["embedding"])

    @cached_property
    def _task(self) -> Task:
        vectors = self.space.vectors(self.weights["class_vectors"])
        return Task(Rows.from_raw(np.empty((0, 0))), vectors, self.card.num_seen)
