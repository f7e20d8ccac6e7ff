"""The format readers behind `spot_jax.data.table`, and the parsing rules that they share."""
