#!/usr/bin/env bash
# Run a command as a Kubernetes JobSet of one pod per host. A dry run prints the manifest.
#   launch/kubernetes.sh [--dry-run] NAME IMAGE HOSTS GPUS_PER_HOST COMMAND...
#   launch/kubernetes.sh cub IMAGE 2 8 spot sweep --config=cub --study=ablation --distributed --workdir=gs://BUCKET/cub
# Build IMAGE from launch/Dockerfile. The workdir must be a gs:// path. SERVICE_ACCOUNT names the
# account that may use the buckets (default: default). SPOT_DATA_DIR, SPOT_JOIN_SECONDS (default:
# 1800), SPOT_HEARTBEAT_SECONDS and JAX_COMPILATION_CACHE_{DIR,MAX_SIZE} are forwarded.
# This has never been run on real hardware.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

[[ $# -ge 5 ]] || exit_with_usage
require_name "$1"
require_counts "$3" "$4"

# The pods mount no persistent volume. Matching the joined arguments also covers `sh -c "spot ..."`.
command_line="${*:5}"
workdir_pattern=".*--workdir[= ]+[\"']?([^ ]*)" # The last occurrence takes effect.
training_pattern='spot +(train|sweep|reproduce)|spot_jax\.main'
error_suffix="is deleted with the pod, with its checkpoints and results. Give --workdir=gs://BUCKET/PATH."
if [[ $command_line =~ $workdir_pattern ]]; then
  workdir=${BASH_REMATCH[1]}
  [[ $workdir == gs://?* || $command_line == *"spot doctor"* && ! $command_line =~ $training_pattern ]] ||
    exit_with_error "The workdir '$workdir' $error_suffix"
elif [[ $command_line =~ $training_pattern ]]; then
  exit_with_error "The default workdir $error_suffix"
fi
export SPOT_JOIN_SECONDS=${SPOT_JOIN_SECONDS:-1800} # Nodes may have to start first.

# Values are inserted as JSON, which is valid YAML. $$ stops Kubernetes from expanding $(NAME).
manifest=$(
  python3 - "$(dirname "${BASH_SOURCE[0]}")/jobset.yaml" "${forwarded_variables[*]}" "$@" <<'PYTHON'
import json, os, pathlib, string, sys

template, variables, name, image, host_count, gpu_count, *command = sys.argv[1:]
values = {
    "name": name,
    "image": image,
    "hosts": int(host_count),
    "hosts_text": host_count,
    "gpus": int(gpu_count),
    "coordinator": f"{name}-hosts-0-0.{name}:8476",
    "account": os.environ.get("SERVICE_ACCOUNT") or "default",
    "command": [argument.replace("$", "$$") for argument in command],
}
substitutions = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
entries = [
    {"name": variable, "value": os.environ[variable].replace("$", "$$")}
    for variable in variables.split()
    if os.environ.get(variable)
]
separator = "\n" + " " * 20  # The indentation of $forwarded_env in the template.
substitutions["forwarded_env"] = separator.join(f"- {json.dumps(x, ensure_ascii=False)}" for x in entries)
print(string.Template(pathlib.Path(template).read_text()).substitute(substitutions))
PYTHON
)
if $dry_run; then
  printf '# kubectl create -f -\n%s\n' "$manifest"
else
  kubectl create -f - <<<"$manifest"
fi
