#!/usr/bin/env bash
# Run a command as several processes on this machine, which communicate only over loopback.
#   launch/local.sh [--dry-run] PROCESSES COMMAND...
#   launch/local.sh 2 spot sweep --config=demo --over=seed=0,1 --distributed --workdir=runs/demo
# DEVICES is each process's number of CPU devices (default: 1), or of GPUs if JAX_PLATFORMS=cuda.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

[[ $# -ge 2 ]] || exit_with_usage
process_count=$1 device_count=${DEVICES:-1}
shift
require_counts "$process_count" "$device_count"
port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
loopback_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")/loopback" && pwd)

pids=()
# Job control shields the children from the terminal's Ctrl-C, so each gets one signal, from the trap.
set -m
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' TERM INT HUP
for ((index = 0; index < process_count; index++)); do
  variables=(
    "JAX_PLATFORMS=${JAX_PLATFORMS:-cpu}"
    "JAX_COORDINATOR_ADDRESS=127.0.0.1:$port"
    "SPOT_NUM_PROCESSES=$process_count"
    "SPOT_PROCESS_ID=$index"
    "no_proxy=127.0.0.1${no_proxy:+,$no_proxy}"
  )
  if [[ ${JAX_PLATFORMS:-cpu} == cpu ]]; then
    variables+=("JAX_NUM_CPU_DEVICES=$device_count" "PYTHONPATH=$loopback_directory${PYTHONPATH:+:$PYTHONPATH}")
  else
    variables+=("JAX_LOCAL_DEVICE_IDS=$(format_range $((index * device_count)) "$device_count")")
  fi
  if $dry_run; then
    run_command env "${variables[@]}" "$@"
  else
    env "${variables[@]}" "$@" </dev/null &
    pids+=($!)
  fi
done
set +m
$dry_run && exit

status=0
for pid in "${pids[@]}"; do
  while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done # A signal interrupts wait.
  wait "$pid" || status=$((status ? status : $?))
done
exit "$status"
