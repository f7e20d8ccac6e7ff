"""`python -m spot_jax.main --config=configs/demo.py`, which is the same as `spot train`."""

import sys

from spot_jax.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", "python -m spot_jax.main", sys.argv[1:]))
