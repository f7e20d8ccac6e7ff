"""`ZeroShotClassifier`: the main job and its model, in scikit-learn's conventions."""

import contextlib
import dataclasses
import inspect
import numbers
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from ml_collections import FrozenConfigDict
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from spot_jax.config import custom_config, override, resolve
from spot_jax.config.overrides import find_overrides
from spot_jax.config.parts import BUILT_IN_PARTS
from spot_jax.config.plugins import load_plugin, register_plugins
from spot_jax.data.custom import dataset_from_tables
from spot_jax.data.names import find_names, parse_integers, to_names
from spot_jax.data.side import SOURCES
from spot_jax.data.table import ExpectedColumns, Table
from spot_jax.data.tables.frames import make_class_table, make_row_table
from spot_jax.errors import Interrupted, SpotError
from spot_jax.extract.base import Sample
from spot_jax.extract.class_texts import ClassTexts
from spot_jax.extract.encoders import OpenEncoders
from spot_jax.model import files
from spot_jax.model.base import Model
from spot_jax.model.inputs import InputReader, to_sample_list
from spot_jax.model.plugins import MissingPlugin, PartSpec, PluginCode, restore_code, split_members
from spot_jax.model.statistics import prepare_for_saving
from spot_jax.runtime.storage import parse_location

if TYPE_CHECKING:
    from spot_jax.model.candidates import SelectionResult

_RENUMBERING_PACKAGES = ("sklearn.ensemble", "sklearn.multiclass")


class InvalidInputError(SpotError, ValueError):
    """A `SpotError` that is also a `ValueError`, as scikit-learn's users expect."""


@contextlib.contextmanager
def _raise_as_value_error() -> Iterator[None]:
    try:
        yield
    except Interrupted:
        raise
    except SpotError as error:
        raise InvalidInputError(*error.args) from error.__cause__


def _build_side_tables(
    expected: ExpectedColumns, unlabelled: Any, *labelled: Any
) -> dict[str, Table]:
    tables = {}
    for name, value in zip(SOURCES, (unlabelled, *labelled), strict=True):
        if value is None:
            continue
        if name != "unlabelled" and not (isinstance(value, tuple | list) and len(value) == 2):
            raise SpotError(f"{name} must be a pair (X, y) of rows and their labels.")
        x, y = (value, None) if name == "unlabelled" else value
        tables[name] = make_row_table(x, y, expected=expected, source=name)
    return tables


def _check_labels_not_renumbered(rows: Table, classes: Table) -> None:
    """Reject a call from a meta-estimator that replaces the labels with 0 to K - 1.

    Such labels are also valid ones, so only the call stack tells the two cases apart.
    """
    labels = set(rows.labels or ())
    if labels != set(map(str, range(len(labels)))) or labels == set(classes.labels or ()):
        return
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        package = ".".join(frame.f_globals.get("__name__", "").split(".")[:2])
        if package in _RENUMBERING_PACKAGES:
            raise SpotError(
                f"The meta-estimators of {package} renumber y from 0, so the labels no longer "
                "identify their class_vectors. Fit each ZeroShotClassifier directly, and combine "
                "the results of predict_proba."
            )


class ZeroShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies rows among classes with training rows and classes that only have a vector.

    Args:
      generator: a `generator.name`, a function, a `Generator` class, or a list of those to mix.
        None uses the recipe's generator.
      recipe: "default" or "paper".
      settings: other keys of the config, as in {"selector.budget": 30}. A key that names a part,
        such as "selector.reward", also takes the class or function itself.
      random_state: the seed of every random choice, or a `RandomState` that draws it. None uses
        NumPy's global state.

    Attributes:
      classes_: seen and unseen, sorted. They are the columns of `predict_proba`.
      unseen_classes_: the classes without training rows.
      n_features_in_, feature_names_in_: the second only if the columns had names.
      results_: after `fit`, the content of a run's `results.json`, with the validation estimate.
    """

    def __init__(
        self,
        generator: PartSpec = None,
        *,
        recipe: str = "default",
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.generator = generator
        self.recipe = recipe
        self.settings = settings
        self.random_state = random_state

    @_raise_as_value_error()
    def fit(
        self,
        X: Any,
        y: Any,
        class_vectors: Any,
        groups: Any = None,
        *,
        unlabelled: Any = None,
        candidates: Any = None,
        examples: Any = None,
    ) -> Self:
        """Train on rows X [N, d] with labels y [N]. A class with a vector and no rows is unseen.

        Args:
          class_vectors: a mapping from label to vector, a data frame with the labels as its index,
            or an array [C, A] whose row indices are the labels.
          groups: [N]. Rows of one group are never split between training and validation.
          unlabelled: rows [M, d] of any classes, known or not.
          candidates, examples: pairs (X, y) of rows whose labels may be wrong, and of a few trusted
            rows. An example of a seen class is a training row.
        """
        from spot_jax.job import train_in_memory  # Slow to import, and prediction does not need it.

        start_time, (classes, numbered) = time.monotonic(), make_class_table(class_vectors)
        rows = make_row_table(X, y, groups, source="X")
        _check_labels_not_renumbered(rows, classes)
        side_tables = _build_side_tables(rows.expected_columns, unlabelled, candidates, examples)
        dataset = dataset_from_tables(rows, classes, None, **side_tables)
        seed = self.random_state
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31 - 1)
        overrides = {
            "seed": seed,
            "generator.name": self.generator,
            **(self.settings or {}),
        }
        with contextlib.ExitStack() as stack:
            model, results = train_in_memory(
                self._resolve_settings(overrides, stack), dataset, start_time
            )
            # Temporary plug-in names expire with this block, so the model stores the objects.
            code: dict[str, PluginCode] = {
                part: [load_plugin(str(name))[0] for name in names]
                for part, names in model.code.items()
            }
        self.results_, self._encoders = results, OpenEncoders()
        return self._set_model(
            replace(model, card=replace(model.card, numbered=numbered), code=code)
        )

    @_raise_as_value_error()
    def predict(
        self, X: Any, unseen_only: bool = False, *, reject: float | None = None
    ) -> np.ndarray:
        """The most probable class [N] of each sample, among all classes or only the unseen ones.

        Args:
          X: rows of features or, for a model with an encoder, texts, images or paths.
          reject: the fraction of known classes' samples to reject. That sets a familiarity
            threshold, and samples below it get None.
        """
        blocks = list(self._stream_embedded(X)) if reject is not None else self._stream_embedded(X)
        class_indices = [self._score_block(x, unseen_only).argmax(axis=1) for x in blocks]
        labels = self.classes_[np.concatenate(class_indices)]
        if reject is None:
            return labels
        threshold = self.model_.compute_threshold(reject, unseen_only)
        is_known = np.concatenate([self.model_.compute_familiarity(x) >= threshold for x in blocks])
        return np.where(is_known, labels, np.array(None))

    def predict_proba(self, X: Any, unseen_only: bool = False) -> np.ndarray:
        """Probabilities [N, classes], ordered as `classes_`; 0 for seen ones if `unseen_only`."""
        return special.softmax(self._score_all_blocks(X, unseen_only), axis=1)

    def decision_function(self, X: Any, unseen_only: bool = False) -> np.ndarray:
        """The logits of `predict_proba`. For two classes, the second minus the first, [N]."""
        scores = self._score_all_blocks(X, unseen_only)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @_raise_as_value_error()
    def score_samples(self, X: Any) -> np.ndarray:
        """Each sample's familiarity [N], which `predict` compares with the rejection threshold."""
        return np.concatenate(
            [self.model_.compute_familiarity(x) for x in self._stream_embedded(X)]
        )

    @_raise_as_value_error()
    def score(self, X: Any, y: Any, sample_weight: Any = None, unseen_only: bool = False) -> float:
        """The accuracy of `predict` on X with labels y [N], from 0 to 1."""
        predicted = to_names(self.predict(X, unseen_only))
        class_names = self.model_.card.class_names
        y = X["label"] if y is None and "label" in getattr(X, "columns", ()) else y
        labels = Table.of("X", np.zeros((len(predicted), 1)), y).require_cells("label")
        is_correct = find_names(predicted, class_names) == find_names(labels, class_names)
        return float(np.average(is_correct, weights=sample_weight))

    @_raise_as_value_error()
    def calibrate(self, unseen_share: float | None) -> Self:
        """Sets the offset to maximise accuracy at that fraction of unseen rows, or H if None."""
        check_is_fitted(self)
        return self._set_model(self.model_.with_unseen_share(unseen_share))

    @_raise_as_value_error()
    def add_classes(self, class_vectors: Any) -> Self:
        """Learn more unseen classes. Only the classifier trains.

        Args:
          class_vectors: a mapping from label to vector or text, a data frame, a table's path,
            or a list of names for the model's template.
        """
        from spot_jax.model.retraining import add_classes

        check_is_fitted(self)
        if isinstance(class_vectors, str | os.PathLike):
            classes = self._reader.read_classes(Path(class_vectors).expanduser())
            names = classes.require_cells("label")
            numbered = to_names(parse_integers(names)) == names
        elif not hasattr(class_vectors, "keys") and to_sample_list(class_vectors):
            texts = ClassTexts.from_names(to_names(class_vectors), "class_vectors")
            classes, numbered = self._reader.encode_classes(texts, "class_vectors"), False
        elif not hasattr(class_vectors, "keys"):
            raise SpotError("New classes need labels: give a mapping from label to vector or text.")
        else:
            vectors = class_vectors
            if not hasattr(vectors, "columns") and (
                contents := to_sample_list([x for _, x in vectors.items()])
            ):
                texts = ClassTexts([Sample("", x, 0, "") for x in contents], are_names=False)
                encoded = self._reader.encode_classes(texts, "class_vectors").x
                vectors = dict(zip(vectors.keys(), encoded, strict=True))
            classes, numbered = make_class_table(vectors, self.model_.expected_vectors)
        model = add_classes(self.model_, classes)
        card = replace(model.card, numbered=model.card.numbered and numbered)
        return self._set_model(replace(model, card=card))

    @_raise_as_value_error()
    def adapt(
        self,
        *,
        unlabelled: Any = None,
        candidates: Any = None,
        examples: Any = None,
        transductive: bool = False,
    ) -> Self:
        """Learn from side information, as `fit` takes it. Only the classifier trains.

        Examples are added to the model's. Unlabelled rows and candidates replace the model's.

        Args:
          transductive: whether the unlabelled rows are the rows that will be predicted.
        """
        from spot_jax.model.side import adapt_model

        check_is_fitted(self)
        if not (
            tables := _build_side_tables(
                self.model_.expected_features, unlabelled, candidates, examples
            )
        ):
            raise SpotError("Give unlabelled rows, candidates or examples.")
        return self._set_model(adapt_model(self.model_, tables, transductive))

    # The quotes are for `inspect.signature`, which would look the name up before it is imported.
    @_raise_as_value_error()
    def select(self, X: Any, y: Any, keep: int | None = None) -> "SelectionResult":  # noqa: UP037
        """`spot select`: the `score` and `kept` [N] of candidates X [N, d] of unseen classes y."""
        from spot_jax.model.candidates import select_external_candidates

        check_is_fitted(self)
        if keep is not None and not (isinstance(keep, numbers.Integral) and keep > 0):
            raise SpotError(f"keep must be a positive integer, not {keep}.")
        pool = (
            Table.of("X", self._reader.read_features(X), y)
            if to_sample_list(X)
            else make_row_table(X, y, expected=self.model_.expected_features, source="X")
        )
        return select_external_candidates(self.model_, pool, keep)

    @_raise_as_value_error()
    def save(
        self, folder: str | Path, overwrite: bool = False, *, keep_training_rows: bool | None = None
    ) -> None:
        """Write the model to the directory `folder`, which `load` and `spot predict` read.

        Args:
          keep_training_rows: whether it holds the rows. None follows the model's setting.
        """
        check_is_fitted(self)
        if keep_training_rows is None:
            keep_training_rows = self.model_.card.settings.get("keep_training_rows", False)
        files.check_no_existing_model(parse_location(folder), overwrite)
        files.save_model(
            prepare_for_saving(self.model_, keep_training_rows), parse_location(folder)
        )

    @classmethod
    @_raise_as_value_error()
    def load(
        cls,
        folder: str | Path,
        generator: PartSpec = None,
        classifier: PartSpec = None,
        *,
        download: bool = False,
        image_model: str | None = None,
        text_model: str | None = None,
    ) -> Self:
        """Load a model that `save` or a run wrote. `get_params` returns its training settings.

        Args:
          generator, classifier: as passed in training. Only a plug-in class must be passed again.
          download: whether an encoder that is not in the hub's cache may be fetched.
          image_model, text_model: an encoder's directory or hub name, if it has moved.
        """
        model = files.load_model(parse_location(folder), True, generator, classifier)
        settings = find_overrides(model.card.settings)
        for key, value in settings.items():
            if key == "generator.name" or key in BUILT_IN_PARTS:
                settings[key] = restore_code(value, model.code.get(key.removesuffix(".name"), ()))
        generator, seed = settings.pop("generator.name", None), settings.pop("seed", 0)
        recipe = model.card.settings["recipe"]
        loaded = cls(generator, recipe=recipe, settings=settings or None, random_state=seed)
        encoder_overrides = {"image": image_model, "clip": image_model, "text": text_model}
        loaded._encoders = OpenEncoders(download, encoder_overrides)
        return loaded._set_model(model)

    @property
    def _reader(self) -> InputReader:
        return InputReader(self.model_, self._encoders)

    def _stream_embedded(self, samples: Any) -> Iterator[np.ndarray]:
        check_is_fitted(self, "model_")
        return self.model_.stream_embedded(self._reader.read_features(samples))

    def _score_block(self, embedded: np.ndarray, unseen_only: bool) -> np.ndarray:
        """Scores [n, classes] in the order of `classes_`. Excluded classes get -inf."""
        scores = self.model_.compute_scores(embedded, unseen_only)
        excluded_scores = np.full((len(scores), len(self.classes_) - scores.shape[1]), -np.inf)
        return np.hstack([excluded_scores, scores])[:, self._order]

    @_raise_as_value_error()
    def _score_all_blocks(self, samples: Any, unseen_only: bool) -> np.ndarray:
        return np.concatenate(
            [self._score_block(x, unseen_only) for x in self._stream_embedded(samples)]
        )

    def _resolve_settings(
        self, overrides: dict[str, Any], stack: contextlib.ExitStack
    ) -> FrozenConfigDict:
        config = custom_config("custom", self.recipe)
        # Parts first, since plug-ins add their own keys.
        part_keys = ("generator.name", *BUILT_IN_PARTS)
        for key, value in sorted(overrides.items(), key=lambda item: item[0] not in part_keys):
            if key.startswith("data."):
                raise SpotError(f"{key} is not an estimator setting. Pass the data to fit instead.")
            if isinstance(value, MissingPlugin):
                raise SpotError(
                    f"{key} of the loaded model is the plug-in {value.name}, and a model never "
                    "runs the code that it names. Give that code again with set_params."
                )
            if dataclasses.is_dataclass(value) and not callable(value):
                raise SpotError(f"{key} takes the class {type(value).__name__}, not an instance.")
            if callable(value) or isinstance(value, list | tuple):
                value = stack.enter_context(register_plugins(split_members(value)))
            if value is not None:
                override(config, key, str(value))
        return resolve(config)

    def _set_model(self, model: Model) -> Self:
        card, labels = model.card, model.labels
        self.model_, self._order = model, np.argsort(labels, kind="stable")
        self.classes_, self.unseen_classes_ = labels[self._order], np.sort(labels[card.num_seen :])
        self.n_features_in_ = model.space.feature_width
        self.__dict__.pop("feature_names_in_", None)
        if card.feature_columns:
            self.feature_names_in_ = np.array(card.feature_columns, object)
        return self
