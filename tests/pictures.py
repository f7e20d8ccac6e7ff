"""Images of ten classes with one sentence each, and tiny encoders with random weights."""

import json

import av
import numpy as np
import onnx
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 40),
    "blue": (40, 60, 220),
    "yellow": (230, 210, 30),
    "black": (10, 10, 10),
}
SHAPES = ("disc", "stripes")
CLASSES = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
UNSEEN = ["red disc", "blue stripes"]
WORDS = ["[UNK]", "a", "picture", "of", *COLOURS, *SHAPES]
SIZE = 32


def draw_image(name, rng):
    colour, shape = name.split()
    image = Image.fromarray(rng.integers(190, 256, (48, 56, 3), np.uint8))
    canvas, (x, y) = ImageDraw.Draw(image), rng.integers(4, 12, 2)
    if shape == "disc":
        canvas.ellipse((x, y, x + 36, y + 34), COLOURS[colour])
    else:
        for left in range(x - 4, 56, 12):
            canvas.rectangle((left, 0, left + 4, 48), COLOURS[colour])
    return image


def write_images(directory, per_class=10):
    """`pictures/` has a directory per seen class, and `new/` and `classes.csv` have all ten."""
    rng = np.random.default_rng(0)
    for name in CLASSES:
        for part, count in (("pictures", 0 if name in UNSEEN else per_class), ("new", 2)):
            for index in range(count):
                (directory / part / name).mkdir(parents=True, exist_ok=True)
                draw_image(name, rng).save(directory / part / name / f"{index}.png")
    lines = [f"{name},A picture of {name}\n" for name in CLASSES]
    (directory / "classes.csv").write_text("".join(["label,text\n", *lines]))


def write_clip(path, frames):
    with av.open(path, "w") as clip:
        stream = clip.add_stream("mpeg4", rate=25)
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            clip.mux(stream.encode(frame))


def make_resnet_weights(stages, depth, width=8, seed=0):
    """A narrow ResNet's state dict, under timm's names."""
    rng, weights = np.random.default_rng(seed), {}

    def add_layer(convolution, norm, input_channels, output_channels, size):
        std = (input_channels * size * size) ** -0.5
        weights[f"{convolution}.weight"] = rng.normal(
            0, std, (output_channels, input_channels, size, size)
        )
        for part in ("weight", "running_var"):
            weights[f"{norm}.{part}"] = rng.uniform(0.5, 1.5, output_channels)
        for part in ("bias", "running_mean"):
            weights[f"{norm}.{part}"] = rng.normal(0, 0.1, output_channels)

    add_layer("conv1", "bn1", 3, width, 7)
    input_channels = width
    for stage, block_count in enumerate(stages, 1):
        output_channels = width * stage * (depth - 1)
        for index in range(block_count):
            block = f"layer{stage}.{index}"
            widths = [input_channels, *[width] * (depth - 1), output_channels]
            for n, size in enumerate((3, 3) if depth == 2 else (1, 3, 1), 1):
                add_layer(f"{block}.conv{n}", f"{block}.bn{n}", widths[n - 1], widths[n], size)
            if input_channels != output_channels:
                add_layer(
                    f"{block}.downsample.0",
                    f"{block}.downsample.1",
                    input_channels,
                    output_channels,
                    1,
                )
            input_channels = output_channels
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_image_model(directory, seed=0):
    """For --image-model. Its features are 32 wide."""
    directory.mkdir(parents=True, exist_ok=True)
    save_file(make_resnet_weights((2, 2, 2, 2), 2, seed=seed), directory / "model.safetensors")
    settings = {"input_size": [3, SIZE, SIZE], "crop_pct": 0.875, "interpolation": "bicubic"}
    settings |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
    config = {"architecture": "resnet18", "pretrained_cfg": settings}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def make_word_vectors():
    return np.random.default_rng(0).normal(size=(len(WORDS), 12)).astype(np.float32)


def write_text_model(directory):
    """For --text-model. A token's state is its word's vector."""
    (directory / "onnx").mkdir(parents=True, exist_ok=True)
    helper, types = onnx.helper, onnx.TensorProto
    graph = helper.make_graph(
        [helper.make_node("Gather", ["words", "input_ids"], ["last_hidden_state"])],
        "words",
        [
            helper.make_tensor_value_info(name, types.INT64, ["texts", "tokens"])
            for name in ("input_ids", "attention_mask")
        ],
        [helper.make_tensor_value_info("last_hidden_state", types.FLOAT, ["texts", "tokens", 12])],
        [onnx.numpy_helper.from_array(make_word_vectors(), "words")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, directory / "onnx/model.onnx")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 256}))
    (directory / "1_Pooling").mkdir(exist_ok=True)
    (directory / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    return directory


def write_models(directory):
    """Write both tiny encoders, and return the `spot extract` arguments that select them."""
    return [
        f"--image-model={write_image_model(directory / 'resnet')}",
        f"--text-model={write_text_model(directory / 'sentences')}",
    ]
