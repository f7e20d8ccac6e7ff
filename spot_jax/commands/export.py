"""`spot export`: writes a model as one ONNX file."""

import argparse
from collections.abc import Sequence

from spot_jax.commands.model_options import parse_local_path
from spot_jax.errors import SpotError


def run(program: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        program,
        description="Write one ONNX file, from raw features to calibrated probabilities, labels "
        "and familiarity. It needs only ONNX Runtime.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's model directory, DIR/model; it may be a gs:// path")
    add(
        "--out", type=parse_local_path, metavar="FILE.onnx", required=True, help="the file to write"
    )
    add("--overwrite", action="store_true", help="replace a file that is already there")
    add("--classifier", metavar="FILE.py:NAME", help="your own classifier, if the model has one")
    options = parser.parse_args(arguments)
    if options.out.suffix.lower() != ".onnx" or options.out.is_dir():
        raise SpotError(f"--out must name a file that ends in .onnx, not {options.out}.")
    if options.out.exists() and not options.overwrite:
        raise SpotError(f"{options.out} exists. Give another --out, or add --overwrite.")

    from spot_jax.extract.base import import_optional
    from spot_jax.model.files import load_model
    from spot_jax.runtime import storage

    import_optional("onnx", "export")
    from spot_jax.model.onnx_graph import build_onnx_model

    model = load_model(storage.parse_location(options.model), classifier=options.classifier)
    storage.write_bytes(options.out, build_onnx_model(model).SerializeToString())
    width, class_count = model.space.feature_width, len(model.card.class_names)
    print(f"{options.out}: {width:,} features to {class_count:,} classes")
