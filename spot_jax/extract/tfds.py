"""Samples from a TensorFlow Datasets data set that is already prepared, without TensorFlow."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from spot_jax.errors import SpotError
from spot_jax.extract.base import Sample


def _get_feature_role(feature: Any) -> str | None:
    types = tfds.features
    if isinstance(feature, types.Sequence):  # Video is a subclass of Sequence.
        return "clip" if isinstance(feature.feature, types.Image) else None
    roles = {"label": types.ClassLabel, "image": types.Image, "text": types.Text}
    return next(
        (role for role, feature_type in roles.items() if isinstance(feature, feature_type)), None
    )


class PreparedDataset:
    """A data set given by its directory, or its name under `TFDS_DATA_DIR`. Never downloads."""

    def __init__(self, reference: str) -> None:
        self._reference, directory = reference, Path(os.path.expanduser(reference))
        try:
            self._builder = (
                tfds.builder_from_directory(directory)
                if (directory / "dataset_info.json").is_file()
                else tfds.core.read_only_builder.builder_from_files(
                    reference, data_dir=os.environ.get("TFDS_DATA_DIR")
                )
            )
        except Exception as error:  # TFDS raises several exception types.
            raise SpotError(
                f"{reference} is no prepared TFDS data set. Give its name, or the directory that "
                f"holds its dataset_info.json. To prepare one: tfds build NAME "
                f"--file_format=array_record ({error})"
            ) from error
        self._label_key = self._find_feature_key("label")
        for kind in ("image", "clip", "text"):
            if content_key := self._find_feature_key(kind):
                self.kind, self._content_key = kind, content_key
                break
        else:
            raise SpotError(f"{reference} has no image, video or text among its features.")

    def _find_feature_key(self, role: str) -> str | None:
        """The key of the feature with `role`: a supervised key, else `role`, else the only one."""
        info = self._builder.info
        keys = [key for key, feature in info.features.items() if _get_feature_role(feature) == role]
        for key in (*(info.supervised_keys or ()), role):
            if key in keys:
                return key
        if len(keys) > 1:
            raise SpotError(
                f"{self._reference} has several {role} features ({', '.join(keys)}), and its "
                "supervised_keys name none of them."
            )
        return keys[0] if keys else None

    def samples(self, split: str) -> tuple[Iterator[Sample], int]:
        """Return a lazy iterator over the samples of `split`, and their count."""
        try:
            examples = self._builder.as_data_source(
                split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
            )
        except Exception as error:
            raise self._build_read_error(split, error) from error
        return self._read_samples(examples, split), len(examples)

    def _read_samples(self, examples: Any, split: str) -> Iterator[Sample]:
        class_names = self._builder.info.features[self._label_key].names if self._label_key else []
        for index in range(len(examples)):
            try:
                features = tf_example_pb2.Example.FromString(examples[index]).features.feature
                parts = list(features[self._content_key].bytes_list.value)
                content: Any = parts if self.kind == "clip" else parts[0]
                content = content.decode() if self.kind == "text" else content
            except Exception as error:
                raise self._build_read_error(split, error) from error
            label_index = features[self._label_key].int64_list.value[0] if self._label_key else -1
            label = (
                class_names[label_index].strip() if label_index >= 0 else None
            )  # -1 withholds a label.
            yield Sample(f"{split}/{index}", content, index + 1, label)

    def _build_read_error(self, split: str, error: Exception) -> SpotError:
        return SpotError(f"The split '{split}' of {self._reference} cannot be read: {error}")
