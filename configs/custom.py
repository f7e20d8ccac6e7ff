"""Your own labelled rows and class vectors. A class without training rows is unseen.

The tables are CSV, TSV, Parquet, NPZ or .mat files: see docs/own-data.md.

  spot train --config=custom --config.data.features=rows.csv --config.data.classes=classes.csv
  spot train --config=custom --config.data.dir=DIRECTORY_THAT_SPOT_EXTRACT_WROTE
"""

from ml_collections import ConfigDict

from spot_jax.config import custom_config


def get_config(recipe: str = "default") -> ConfigDict:
    return custom_config("custom", recipe)
