# shellcheck shell=bash
# Shared by .ci/run and .ci/full, in which each part is a function.

# CI reaches Debian's mirror, and not upstream's servers.
export MPIFORGE_SOURCES=${MPIFORGE_SOURCES:-debian}
# A skip for a reason that tests/skips.py does not list then fails its test.
export CI=true
# Kept beside ccache, so that a second run builds only what changed.
ci_channel=${MPIFORGE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/mpiforge}/ci-channel
results=$(mktemp -d)
trap 'rm -r "$results"' EXIT

with_channel() {
  MPIFORGE_CHANNEL=$ci_channel ./pixiw run "$@"
}

backend() {
  ./pixiw run --manifest-path tests/backend/pixi.toml -e "$@"
}

# The backend then compiles in half the time.
unoptimised() {
  SKBUILD_CMAKE_ARGS='-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG' "$@"
}

# What the parts would otherwise install at the same time.
setup() {
  bash tests/cluster/install.sh
  ./pixiw install -e dev
  ./pixiw lock --quiet --manifest-path tests/backend/pixi.toml
}

# Prints a part's output in one piece, once it has ended.
run_part() {
  local started=$SECONDS verdict=passed
  # In the background, since `set -e` does not hold in a function on the left of `||`.
  "$1" >"$results/$1.log" 2>&1 </dev/null &
  wait $! || verdict=FAILED
  printf '%-16s %5d s  %s\n' "$1" $((SECONDS - started)) "$verdict" |
    tee -a "$results/table" | flock "$results" cat "$results/$1.log" -
}

# side_by_side 'PART...'...: runs two lists at a time, and goes on past a failure.
# Parts that need each other's files, or that install into one environment, belong in one list.
side_by_side() {
  local list part running=0
  for list; do
    ((running++ < 2)) || wait -n
    for part in $list; do run_part "$part"; done &
  done
  wait
}

summarize() {
  printf '\n%s\n%-16s %5d s\n' "$(<"$results/table")" 'in all' "$SECONDS"
  ! grep -q FAILED "$results/table"
}
