#!/usr/bin/env bash
# Run a command in the project's virtual environment, which is first created or updated if needed.
#   launch/in_venv.sh python -m spot_jax.main --config=configs/demo.py
# PYTHON selects the interpreter (default: .python-version's), and VENV the directory (default: .venv).
# EXTRAS names optional dependencies, as in EXTRAS=cuda,buckets. The development tools are installed
# only for the commands that are such tools.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
extras=${EXTRAS:-}
case ${1:-} in pytest | ruff | mypy) extras=dev${extras:+,$extras} ;; esac
fingerprint="$extras $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"

if ! grep -qsxF "$fingerprint" "$venv/installed"; then
  python=${PYTHON:-python$(<"$root/.python-version")}
  if ! command -v "$python" >/dev/null; then
    echo "Error: $python was not found. Install it, or give its path in PYTHON." >&2
    exit 2
  fi
  echo "Installing into $venv" >&2
  "$python" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root${extras:+[$extras]}" >&2
  echo "$fingerprint" >>"$venv/installed"
fi
# pip compiles no bytecode, since most modules are never imported. Unless Python stores that of the
# imported ones, each process takes several seconds longer to start.
unset PYTHONDONTWRITEBYTECODE
PATH=$venv/bin:$PATH exec "$@"
