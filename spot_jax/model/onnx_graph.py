"""A model as one ONNX graph, from raw features to probabilities, labels and familiarity."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import spot_jax
from spot_jax.classifiers.familiarity import build_direction_map
from spot_jax.config.plugins import is_plugin
from spot_jax.core.spaces import SIGNED_WEIGHT, Space
from spot_jax.core.types import Params
from spot_jax.errors import SpotError
from spot_jax.model.base import Model

_OPSET, _IR_VERSION = 18, 8  # ONNX Runtime 1.14 and later.
_REJECT_FRACTIONS = (0.01, 0.02, 0.05, 0.1)
_EPSILON = np.float32(1e-12)


class _Graph:
    """Collects nodes. A value is a node's output name, and an array becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_affine(self, x: str, kernel: np.ndarray, bias: np.ndarray | None = None) -> str:
        """x @ `kernel` + `bias`."""
        product = self.add("MatMul", x, np.float32(kernel))
        return product if bias is None else self.add("Add", product, np.float32(bias))

    def add_layer(self, x: str, layer: Params) -> str:
        return self.add_affine(x, layer["kernel"].T, layer.get("bias"))

    def reduce_rows(self, operator: str, x: str) -> str:
        """[N, 1]."""
        return self.add(f"Reduce{operator}", x, [1])

    def normalize_rows(self, x: str) -> str:
        return self.add("Div", x, self.add("Max", self.reduce_rows("L2", x), _EPSILON))

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def build_onnx_model(model: Model) -> onnx.ModelProto:
    """Its columns follow `ZeroShotClassifier.classes_`. Raises for a refiner or a plug-in."""
    card, weights, graph = model.card, model.weights, _Graph()
    if "generator" in weights:
        raise SpotError(
            f"This model's generator, {card.settings['generator']['name']}, refines the features, "
            "which cannot be exported. Train with another generator.name."
        )
    params = weights["classifier"]
    if is_plugin(name := card.settings["classifier"]["name"]) and "members" not in params:
        raise SpotError(f"The classifier {name} cannot be exported. Only a Linear plug-in can.")
    x = _add_space(graph, model.space)
    if (whitening := weights["embedding"].get("whitening")) is not None:
        x = graph.normalize_rows(graph.add_affine(x, whitening))
    offsets = np.float32(model.offset * (np.arange(len(card.class_names)) < card.num_seen))
    scores = graph.add("Sub", _add_scores(graph, x, params, card.num_seen), offsets)
    order = np.argsort(model.labels, kind="stable")
    labels, scores = model.labels[order], graph.add("Gather", scores, order, axis=1)
    graph.add("Softmax", scores, axis=1, output="probabilities")
    graph.add("Gather", labels, graph.add("ArgMax", scores, axis=1, keepdims=0), output="label")
    outputs = {"probabilities": (np.float32, len(labels)), "label": (labels.dtype,)}
    if "means" in weights:
        inverse_whitening, centres = build_direction_map(weights["means"], weights["embedding"])
        x = x if inverse_whitening is None else graph.add_affine(x, inverse_whitening)
        cosines = graph.add_affine(graph.normalize_rows(x), centres.T)
        graph.add("ReduceMax", cosines, [1], keepdims=0, output="familiarity")
        outputs["familiarity"] = (np.float32,)
    input_dtype = np.float32 if model.space.offset is None else np.float64
    result = helper.make_model(
        helper.make_graph(
            graph.nodes,
            card.settings["name"],
            [_describe_value("features", input_dtype, model.space.feature_width)],
            [_describe_value(name, *description) for name, description in outputs.items()],
            graph.constants,
        ),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="spot_jax",
        producer_version=spot_jax.__version__,
    )
    helper.set_model_props(result, _build_metadata(model, labels))
    return result


def _add_space(graph: _Graph, space: Space) -> str:
    """`Space.rows` of the graph's input."""
    x = "features"
    if space.offset is not None:
        x = graph.add("Cast", graph.add("Sub", x, space.offset), to=onnx.TensorProto.FLOAT)
    if space.rooted:
        x = graph.add("Mul", graph.add("Sign", x), graph.add("Sqrt", graph.add("Abs", x)))
    if space.rooted or space.normalized:
        x = graph.normalize_rows(x)
    x = graph.add("Sub", x, np.float32(space.origin))
    if space.scale is not None:
        x = graph.add("Mul", x, np.float32(space.scale))
    if space.magnitudes:
        signed = graph.add("Mul", graph.add("Asinh", x), np.float32(SIGNED_WEIGHT))
        magnitude = graph.add("Log", graph.add("Add", graph.add("Mul", x, x), np.float32(1)))
        x = graph.add("Concat", signed, magnitude, axis=1)
    if space.transform.ndim == 1:
        return graph.add("Mul", x, np.float32(space.transform))
    return graph.add_affine(x, space.transform, space.bias)


def _add_scores(graph: _Graph, x: str, params: Params, num_seen: int) -> str:
    """The generalised scores of a linear classifier, the reference softmax or an entropy gate."""
    if "inner" not in params:
        return graph.add_layer(x, params.get("generalised", params))
    scores = _add_scores(graph, x, params["inner"], num_seen)
    if "detector" not in params:
        return scores
    detector, hidden = params["detector"], x
    for name in ("hidden", "second"):
        hidden = graph.add("Relu", graph.add_layer(hidden, detector[name]))
    log_probs = graph.add("LogSoftmax", graph.add_layer(hidden, detector["output"]), axis=1)
    terms = graph.add("Mul", graph.add("Exp", log_probs), log_probs)
    margin = graph.add("Add", graph.reduce_rows("Sum", terms), np.float32(params["threshold"]))
    seen = graph.add("Slice", scores, [0], [num_seen], [1])
    if "zsl" in params["inner"]:  # The reference softmax has its own for the unseen classes.
        unseen = graph.add_layer(x, params["inner"]["zsl"])
    else:
        unseen = graph.add("Slice", scores, [num_seen], [np.iinfo(np.int64).max], [1])
    seen, unseen = (graph.add("Sub", z, graph.reduce_rows("Max", z)) for z in (seen, unseen))
    return graph.add("Concat", graph.add("Add", seen, margin), unseen, axis=1)


def _describe_value(name: str, dtype: Any, *row_shape: int) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, ["rows", *row_shape])


def _build_metadata(model: Model, labels: np.ndarray) -> dict[str, str]:
    """Each value is JSON."""
    metadata = {
        "class_names": labels.tolist(),
        "unseen_classes": np.sort(model.labels[model.card.num_seen :]).tolist(),
        "feature_columns": model.card.feature_columns,
        "encoder": model.card.encoders.get("features"),
    }
    if model.weights["summary"]:
        thresholds = {x: model.compute_threshold(x, False) for x in _REJECT_FRACTIONS}
        metadata["reject_thresholds"] = thresholds
    return {key: json.dumps(value) for key, value in metadata.items() if value is not None}
