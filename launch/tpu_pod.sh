#!/usr/bin/env bash
# Install this checkout on every host of an existing TPU VM pod, start a command on all of them,
# and follow its log. The job continues if this script or its connection ends.
#   launch/tpu_pod.sh [--dry-run] NAME ZONE COMMAND...
#   launch/tpu_pod.sh my-pod us-central2-b spot doctor --distributed --workdir=gs://BUCKET/doctor
# Instead of a command, --attach follows the log again, and --stop makes the job save and stop.
# SPOT_DATA_DIR, SPOT_{JOIN,HEARTBEAT}_SECONDS and JAX_COMPILATION_CACHE_{DIR,MAX_SIZE} are forwarded,
# and gcloud's own settings select the project. This has never been run on real hardware.
set -euo pipefail
script_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=launch/common.sh
source "$script_directory/common.sh"

[[ $# -ge 3 ]] || exit_with_usage
name=$1 worker_options=("--zone=$2" --worker=all) tpu_command=(gcloud compute tpus tpu-vm)
shift 2
require_name "$name"

run_on_hosts() {
  run_command "${tpu_command[@]}" ssh "$name" "${worker_options[@]}" "--command=$(quote_arguments bash tpu_host.sh "$@")"
}

case $1 in
  --attach) run_on_hosts follow ;;
  --stop) run_on_hosts stop ;;
  *)
    staging_directory=$(mktemp -d)
    trap 'rm -rf "$staging_directory"' EXIT
    variables=()
    for variable in "${forwarded_variables[@]}"; do
      [[ -z ${!variable:-} ]] || variables+=("$variable=${!variable}")
    done
    run_command tar -czf "$staging_directory/spot_jax.tar.gz" -C "$script_directory/.." --exclude=__pycache__ \
      spot_jax configs pyproject.toml requirements.txt README.md LICENSE .python-version
    run_command "${tpu_command[@]}" scp "$staging_directory/spot_jax.tar.gz" "$script_directory/tpu_host.sh" \
      "$name:" "${worker_options[@]}"
    run_on_hosts start "$(date +%s)-$$" env ${variables[@]+"${variables[@]}"} "$@"
    run_on_hosts follow
    ;;
esac
