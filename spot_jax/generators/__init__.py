"""Feature generators, by the names that `generator.name` takes."""

import dataclasses
from typing import Any

from spot_jax.config.generator_choice import get_members
from spot_jax.config.plugins import is_plugin, load_plugin
from spot_jax.errors import SpotError
from spot_jax.generators.base import Generator
from spot_jax.generators.bidir_gan import BidirGan
from spot_jax.generators.cmc_gan import CmcGan
from spot_jax.generators.cycle_wgan import CycleWgan
from spot_jax.generators.daa import Daa
from spot_jax.generators.f_vaegan import FVaegan
from spot_jax.generators.ffg import Ffg
from spot_jax.generators.free import Free
from spot_jax.generators.gaussian import Gaussian
from spot_jax.generators.ggm import Ggm
from spot_jax.generators.host import HostGenerator
from spot_jax.generators.mixture import Mixture
from spot_jax.generators.nerenet import NereNet
from spot_jax.generators.od import Od
from spot_jax.generators.wgan import Wgan

GENERATORS: dict[str, type[Generator]] = {
    "wgan": Wgan,
    "cycle_wgan": CycleWgan,
    "f_vaegan": FVaegan,
    "free": Free,
    "cmc_gan": CmcGan,
    "nerenet": NereNet,
    "daa": Daa,
    "bidir_gan": BidirGan,
    "ggm": Ggm,
    "od": Od,
    "ffg": Ffg,
    "gaussian": Gaussian,
}


def build_generator(settings: dict[str, Any], dtype: str) -> Generator:
    """Builds the generator from resolved `config.generator` settings.

    `settings["name"]` is a string, a `Generator` subclass or a `host.HostFit` function.
    """
    name = settings["name"]
    kwargs = {key: value for key, value in settings.items() if key not in ("name", "source_sha256")}
    if kwargs.pop("members", None):
        generators = (build_generator(member, dtype) for member in get_members(settings))
        return Mixture(dtype=dtype, members=tuple(generators), **kwargs)
    cls = name
    if isinstance(name, str):
        cls = load_plugin(name)[0] if is_plugin(name) else GENERATORS[name]
    if not (isinstance(cls, type) and issubclass(cls, Generator)):
        cls, kwargs = HostGenerator, kwargs | {"function": cls}
    elif cls.sample is Generator.sample or (
        cls.fit is Generator.fit and cls.plan_fit is Generator.plan_fit
    ):
        raise SpotError(f"The generator {name} must define fit and sample.")
    elif cls.pool is not Generator.pool:
        raise SpotError(
            f"The generator {name} overrides pool, which a run does not call. Override sample, "
            "sample_class or build_sampler instead."
        )
    field_names = {field.name for field in dataclasses.fields(cls)}
    try:
        return cls(
            dtype=dtype, **{key: value for key, value in kwargs.items() if key in field_names}
        )
    except TypeError as error:
        raise SpotError(f"Give each field of the generator {name} a default: {error}") from error
