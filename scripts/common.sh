# Shared by the scripts, which source it. It changes to the root of the checkout or bundle.
# shellcheck shell=bash
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
caller_folder=$PWD
cd "$root"
tools=$root/.tools
# WSL2 keeps nvidia-smi in a folder that is not on every PATH.
PATH=$tools/bin:$tools/venv/bin:$PATH:/usr/sbin:/usr/lib/wsl/lib

say() { printf '\n== %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# Prints the comment at the top of the running script, and exits with the given status.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$root/scripts/${0##*/}" | grep -v '^shellcheck'
  exit "$1"
}
case ${1-} in -h | --help) usage 0 ;; esac

# A path that the user gave, made absolute.
user_path() { (cd "$caller_folder" && realpath -m -- "$1"); }

has_gpu() { nvidia-smi -L 2>/dev/null | grep '^GPU ' >/dev/null; }

# One job a core, with 1.5 GB of memory for each.
job_count() {
  local cores fit
  cores=$(nproc)
  fit=$(awk '/^MemAvailable:/ { print int($2 / 1500000) }' /proc/meminfo)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((fit < 1 ? 1 : fit < cores ? fit : cores))}"
}

# build PRESET [TARGET...]: every target unless some are named.
build() {
  local preset=$1
  shift
  cmake --build "build/$preset" --parallel "$(job_count)" --target "${@:-all}"
}

# attempt NAME COMMAND...: a failure is noted, and stops nothing until finish_attempts.
failed_attempts=()
attempt() {
  local name=$1 start=$SECONDS
  shift
  say "$name"
  "$@" || failed_attempts+=("$name")
  echo "$name took $((SECONDS - start)) s"
}

finish_attempts() {
  ((${#failed_attempts[@]} == 0)) || die "failed: $(printf '[%s] ' "${failed_attempts[@]}")"
  say "All passed"
}
