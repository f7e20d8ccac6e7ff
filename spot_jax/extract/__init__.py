"""Encoding of images, clips and texts as vectors. JAX and the extras are imported lazily."""

from spot_jax.data.tables.encoder_record import check_same_encoder
from spot_jax.extract.encoders import encode, load_encoder, rebuild_encoder, stream_encoded
from spot_jax.extract.samples import needs_encoding

__all__ = [
    "check_same_encoder",
    "encode",
    "load_encoder",
    "needs_encoding",
    "rebuild_encoder",
    "stream_encoded",
]
