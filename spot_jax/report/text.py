"""Text formatting shared by the printed tables and the HTML pages."""

from collections.abc import Iterable, Mapping
from typing import Any


def merge_lines(lines: Mapping[str, Iterable[str]]) -> list[str]:
    """Deduplicates lines by run name. A line that only some runs have is prefixed with them."""
    names_by_line: dict[str, list[str]] = {}
    for name, run_lines in lines.items():
        for line in dict.fromkeys(run_lines):
            names_by_line.setdefault(line, []).append(name)
    return [
        line if len(names) == len(lines) else f"{format_names(names, 3)}: {line}"
        for line, names in names_by_line.items()
    ]


def format_names(names: list[str], max_count: int = 1) -> str:
    """Joins the first `max_count` names, and counts the rest."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def list_messages(results: Mapping[str, Any]) -> list[str]:
    """A run's warnings, followed by its notes."""
    prefixes = {"warnings": "Warning", "notes": "Note"}
    return [
        f"{prefix}: {line}" for key, prefix in prefixes.items() for line in results.get(key) or ()
    ]


def get_generator(results: Mapping[str, Any]) -> dict[str, Any]:
    """The configured generator, or the fallback generator if the run used one."""
    return {**results["config"]["generator"], **(results.get("generator") or {})}


def format_method(results: Mapping[str, Any]) -> str:
    """A run's recipe, generator, protocol and seed."""
    config, generator = results["config"], get_generator(results)
    provenance = f" ({generator['standing']})" if generator.get("standing") else ""
    protocol = results.get("protocol", "inductive")
    parts = [f"{config['recipe']} recipe", f"{generator['name']} generator{provenance}"]
    parts += [] if protocol == "inductive" else [f"protocol {protocol}"]
    return ", ".join([*parts, f"seed {config['seed']}"])
