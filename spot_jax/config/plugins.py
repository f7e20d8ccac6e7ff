"""Plug-ins: user-defined classes and functions, named "FILE.py:NAME" or "MODULE:NAME"."""

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import itertools
import os
import re
import runpy
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from spot_jax.config.ranges import Settings
from spot_jax.environment import compilation_cache
from spot_jax.errors import SpotError, build_unknown_name_error

_registered_objects: dict[str, Any] = {}  # By the name that `register_plugins` gave them.
_object_numbers = itertools.count(1)


def is_plugin(name: str) -> bool:
    return ":" in name


@contextlib.contextmanager
def register_plugins(parts: list[Any]) -> Iterator[str]:
    """Name the callables in `parts` for `load_plugin`, and yield all names joined by "+".

    A config holds only strings. The names expire when the context exits.
    """
    names = []
    for part in parts:
        name = part
        if callable(part):
            base_name = re.sub(r"\W", "", getattr(part, "__name__", type(part).__name__))
            name = f"<object>:{base_name}_{next(_object_numbers)}"
            _registered_objects[name] = part
        names.append(name)
    try:
        yield "+".join(names)
    finally:
        for name in names:
            _registered_objects.pop(name, None)


def load_plugin(name: str, part: str = "generator") -> tuple[Any, str]:
    """Run the user's module, and return the named class or function and the file's SHA-256."""
    if name in _registered_objects:
        return _registered_objects[name], ""
    compilation_cache.set_program_directory(None)  # Its keys do not cover user code.
    source, _, attribute = name.rpartition(":")
    is_file, path = source.lower().endswith(".py"), Path(os.path.expanduser(source))
    if is_file and not path.is_file():
        raise SpotError(f"There is no {part} file {path}.")
    try:
        if is_file:
            digest = _hash_file(path)
            namespace = _run_file(path.resolve(), digest)
        else:
            module = importlib.import_module(source)
            digest, namespace = _hash_file(Path(inspect.getfile(module))), vars(module)
    except Exception as error:  # User code can raise any type.
        raise SpotError(f"Loading the {part} {name} failed: {error!r}") from error
    if attribute not in namespace:
        callable_names = (key for key, value in namespace.items() if callable(value))
        raise build_unknown_name_error(f"class or function of {source}", attribute, callable_names)
    if not callable(namespace[attribute]):
        raise SpotError(f"The {part} {name} must be a class or a function.")
    return namespace[attribute], digest


def get_base_modules(plugin: Any) -> list[str]:
    """The modules of `spot_jax.generators` that a class inherits from, nearest first."""
    modules = (base.__module__.rpartition(".") for base in getattr(plugin, "__mro__", ()))
    return [module for package, _, module in modules if package == "spot_jax.generators"]


def get_field_defaults(plugin: Any) -> Settings:
    """The fields of a dataclass, with None for no plain default. Other callables have none."""
    return {
        field.name: field.default if isinstance(field.default, int | float | str) else None
        for field in (dataclasses.fields(plugin) if _is_part_class(plugin) else ())
        if field.name != "dtype"
    }


def collect_plain_defaults(plugins: Iterable[Any]) -> Settings:
    """The fields of `plugins` that have plain defaults, and so can be settings."""
    fields = (item for plugin in plugins for item in get_field_defaults(plugin).items())
    return {name: default for name, default in fields if default is not None}


def find_default_fields(plugin: Any) -> set[str]:
    """The fields whose defaults a plug-in declares itself, rather than inherits from `spot_jax`."""
    if not (isinstance(plugin, type) and dataclasses.is_dataclass(plugin)):
        return set()
    inherited = {
        field
        for base in plugin.__mro__
        if dataclasses.is_dataclass(base) and base.__module__.startswith("spot_jax.")
        for field in dataclasses.fields(base)
    }
    return {
        field.name
        for field in set(dataclasses.fields(plugin)) - inherited
        if not (field.default is field.default_factory is dataclasses.MISSING)
    }


def _is_part_class(plugin: Any) -> bool:
    """Whether `plugin` is a dataclass that inherits from this package or from a Flax module."""
    packages = {base.__module__.partition(".")[0] for base in getattr(plugin, "__mro__", ())}
    return dataclasses.is_dataclass(plugin) and not packages.isdisjoint({"spot_jax", "flax"})


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def _run_file(path: Path, _sha256: str) -> dict[str, Any]:
    """Cached by path and digest, so that a class keeps its identity and its JIT cache entries."""
    return runpy.run_path(str(path))
