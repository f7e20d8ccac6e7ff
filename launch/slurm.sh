#!/usr/bin/env bash
# Submit a command to Slurm, as one process on each node with all of that node's GPUs and memory.
#   launch/slurm.sh [--dry-run] NODES GPUS_PER_NODE COMMAND...
#   launch/slurm.sh 2 8 spot sweep --config=cub --study=ablation --distributed --workdir=/shared/runs/cub
# The nodes inherit this environment. sbatch's own variables, such as SBATCH_PARTITION and
# SBATCH_TIMELIMIT, set the other options. This has never been run on real hardware.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

[[ $# -ge 3 ]] || exit_with_usage
node_count=$1 gpu_count=$2
shift 2
require_counts "$node_count" "$gpu_count"

# By default, JAX would give each task one GPU.
batch_script=$(quote_arguments srun --kill-on-bad-exit env "JAX_LOCAL_DEVICE_IDS=$(format_range 0 "$gpu_count")" "$@")
# The job ends with its batch shell, which must outlive a SIGTERM for the tasks to have time to save.
batch_script="trap : TERM; $batch_script; exit \$?"
# --exclusive allocates all of a node's cores, but only the partition's default memory.
allocation=(--exclusive)
[[ -n ${SBATCH_MEM_PER_NODE:-}${SBATCH_MEM_PER_CPU:-}${SBATCH_MEM_PER_GPU:-} ]] || allocation+=(--mem=0)
# A preempted job is requeued and resumes. Two minutes before its time limit, it saves and stops.
run_command sbatch --job-name=spot "--nodes=$node_count" --ntasks-per-node=1 "--gpus-per-node=$gpu_count" \
  "${allocation[@]}" --requeue --signal=TERM@120 --open-mode=append "--wrap=$batch_script"
