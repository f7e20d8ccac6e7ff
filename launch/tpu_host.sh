#!/usr/bin/env bash
# tpu_pod.sh runs this on each host, in the home directory. The job outlives the ssh session, and
# each subcommand is idempotent, because gcloud retries it when a connection drops.
#   tpu_host.sh start ID COMMAND... | follow | stop
set -euo pipefail
job_dir=spot_job

start() {
  local id=$1
  shift
  mkdir -p $job_dir
  [[ -f $job_dir/id && $(<$job_dir/id) == "$id" ]] && return
  exec 9>$job_dir/lock
  if ! flock --wait 1 9; then
    echo "Error: a job is running here. Follow it with --attach, or end it with --stop." >&2
    exit 2
  fi
  [[ -f $job_dir/log ]] && cat $job_dir/log >>$job_dir/earlier.log
  rm -f $job_dir/log $job_dir/status $job_dir/pid
  echo "$id" >$job_dir/id
  setsid bash "$0" supervise_job "$@" >$job_dir/log 2>&1 </dev/null & # It inherits the lock.
  until [[ -f $job_dir/pid ]] || ! kill -0 $!; do sleep 0.05; done
}

supervise_job() {
  local status=0
  install_and_run "$@" 9>&- &
  echo $! >$job_dir/pid
  wait $! || status=$?
  echo "$status" >$job_dir/status
}

# A TPU VM's own Python may be too old, so uv supplies one. With --target, pip also works on an
# externally managed Python (PEP 668), and needs no python3-venv package.
install_and_run() {
  rm -rf $job_dir/source && mkdir $job_dir/source
  tar -xzf spot_jax.tar.gz -C $job_dir/source
  local uv=spot_uv/bin/uv
  [[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target spot_uv uv
  $uv venv --quiet --allow-existing --python "$(<$job_dir/source/.python-version)" spot_venv
  $uv pip install --quiet --python spot_venv --reinstall-package spot_jax \
    "./$job_dir/source[tpu,buckets]"
  PATH=$PWD/spot_venv/bin:$PATH exec "$@"
}

# Prints the log until the job ends, and exits with its status.
follow() {
  flock --shared $job_dir/lock true &
  tail --lines=+1 --follow --sleep-interval=0.2 --pid=$! $job_dir/log
  exit "$(cat $job_dir/status 2>/dev/null || echo 1)"
}

stop() {
  [[ -f $job_dir/lock ]] || return 0
  flock --shared --nonblock $job_dir/lock true || kill -TERM "$(<$job_dir/pid)"
  flock --shared $job_dir/lock true
}

"$@"
