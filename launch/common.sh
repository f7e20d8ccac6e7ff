# shellcheck shell=bash
# Functions shared by the launchers. Sourcing this file consumes a leading --dry-run or --help.

# Print the launcher's header comment, and exit with status $1 (default: 2).
exit_with_usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit "${1:-2}"
}

exit_with_error() {
  echo "Error: $1" >&2
  exit 2
}

require_counts() {
  local count
  for count; do
    [[ $count =~ ^[1-9][0-9]{0,3}$ ]] || exit_with_error "'$count' is not a count from 1 to 9999."
  done
}

require_name() {
  [[ $1 =~ ^[a-z]([-a-z0-9]*[a-z0-9])?$ ]] || exit_with_error "'$1' is not a name of a-z, 0-9 and hyphens."
}

# `format_range START COUNT`: `format_range 2 3` prints 2,3,4.
format_range() {
  seq "$1" $(($1 + $2 - 1)) | paste -s -d, -
}

# Print the arguments as one line that a shell parses into the same arguments.
quote_arguments() {
  python3 -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "$@"
}

# Run a command, or print it in a dry run.
run_command() {
  if $dry_run; then quote_arguments "$@"; else "$@"; fi
}

# Launchers whose hosts do not inherit the environment forward these variables, if they are set.
# shellcheck disable=SC2034
forwarded_variables=(
  SPOT_DATA_DIR SPOT_JOIN_SECONDS SPOT_HEARTBEAT_SECONDS
  JAX_COMPILATION_CACHE_DIR JAX_COMPILATION_CACHE_MAX_SIZE
)

dry_run=false
case ${1:-} in
  --dry-run) dry_run=true && shift ;;
  -h | --help) exit_with_usage 0 ;;
esac
