"""A run's metadata in the report: data, timings, hardware and settings."""

from collections.abc import Mapping
from typing import Any

from spot_jax.config.resolution import flatten
from spot_jax.report.markup import Cell, Table
from spot_jax.report.page import Section
from spot_jax.report.text import format_method
from spot_jax.runtime.devices import format_devices


def format_subtitle(results: Mapping[str, Any]) -> str:
    text = format_method(results)
    text = text[0].upper() + text[1:]
    if "splits" in results:
        return f"{text}, over {len(results['splits'])} class splits."
    data = results["data"]
    return (
        f"{text}. Data: {len(data['seen_classes']):,} seen and "
        f"{len(data['unseen_classes']):,} unseen classes; "
        f"{data['training_rows']:,} training and {data['test_rows']:,} test rows; "
        f"{data['feature_width']:,} features, and class vectors of {data['class_vector_width']:,}."
    )


def build_metadata_section(results: Mapping[str, Any]) -> Section:
    metadata = {
        "Seconds": ", ".join(f"{stage} {x:,.1f}" for stage, x in results["seconds"].items()),
        "Generator steps": f"{results['generator_steps']:,}",
        "Devices": f"{format_devices(results['devices'])}, with products in {results['dtype']}",
        "Versions": ", ".join(f"{name} {version}" for name, version in results["versions"].items()),
    }
    rows: list[list[Cell]] = [[name, entry] for name, entry in metadata.items()]
    files: list[list[Cell]] = [[file["name"], file["sha256"]] for file in results["data"]["files"]]
    settings: list[list[Cell]] = [
        [key, str(value)] for key, value in flatten(results["config"]) if value is not None
    ]
    tables = (
        Table("Time and machine", ["Of", "Value"], rows, is_collapsed=True),
        Table("Settings", ["Key", "Value"], settings, is_collapsed=True),
        Table("Source files", ["File", "SHA-256"], files, is_collapsed=True),
    )
    return Section("The run", "", [table for table in tables if table.rows])
