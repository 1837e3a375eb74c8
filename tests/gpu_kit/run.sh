#!/usr/bin/env bash
# Usage: run.sh [RESULTS]
# Builds the backend for the PyTorch of $PYTHON, and checks and times it on the GPU. It needs no
# network, and installs nothing outside the kit. Without a GPU it uses the stand-in CUDA runtime.
set -euo pipefail

kit=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-$kit/results}"
results=$(cd "${1:-$kit/results}" && pwd)
python=${PYTHON:-python3}
cd "$kit"

export OPAL_PREFIX=$kit/mpi PRTE_PREFIX=$kit/mpi PMIX_PREFIX=$kit/mpi MPI_HOME=$kit/mpi ZSTD_ROOT=$kit/mpi
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 CMAKE_GENERATOR=Ninja

# An environment that sees the machine's packages first, and then the kit's.
"$python" -m venv --without-pip env
"$python" - "$kit/tools" >"$(echo env/lib/python*/site-packages)/outside.pth" <<'END'
import sys
for folder in [*filter(None, sys.path), sys.argv[1]]:
    print(f"import site; site.addsitedir({folder!a})")
END
export PATH=$kit/env/bin:$kit/mpi/bin:$PATH

failed=()
step() {
  local name=$1 started=$SECONDS
  shift
  # Whatever hangs, the script ends within eight minutes. Interrupted, pytest still reports.
  timeout --signal=INT --kill-after=15 "$((SECONDS < 460 ? 460 - SECONDS : 1))" "$@" >"$results/$name" || failed+=("$name")
  echo "$name: $((SECONDS - started)) s"
}

step build.txt python -m pip install --no-index --no-deps --no-build-isolation --force-reinstall \
  --root-user-action=ignore ./backend
if ((${#failed[@]})); then
  cat "$results/build.txt"
  exit 1
fi

mapfile -t stand_in < <(python tests/backend/stand_in.py)
if ((${#stand_in[@]})); then
  echo "PyTorch finds no GPU. These results are the stand-in's, and its times mean nothing." |
    tee "$results/no-gpu.txt"
fi

step doctor.json pytorch-mpi doctor --gpu --json --timeout 60 "${stand_in[@]/#/--env=}"
for way in mpi:host mpi:stream gloo:host; do
  step "bench-${way/:/-}.json" timeout 40 pytorch-mpi bench -n 2 --device cuda --backend "${way%:*}" \
    --operations all_reduce,broadcast --sizes 4,64K,1M,25M --samples 3 --json \
    --env "PYTORCH_MPI_DEVICE_WAIT=${way#*:}" "${stand_in[@]/#/--env=}"
done

# The doctor has just run, and the other tests that are left out need namespaces.
# Most of a test's time goes into starting its ranks, so several run at once where there are cores.
workers=$(($(nproc) / 3))
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
step tests.txt python -m pytest tests/backend/test_{cuda_*,training}.py -v -m cuda \
  -p xdist --dist worksteal -n $((workers < 6 ? workers : 6)) \
  -k 'not doctor and not across_hosts and not as_slow_as_the_link and not on_a_jetson'
tail -n 1 "$results/tests.txt"

echo "$SECONDS s in all. The results are in $results."
if ((${#failed[@]})); then
  echo "error: these steps failed: ${failed[*]}" >&2
  exit 1
fi
