#!/usr/bin/env bash
# Usage: run.sh [RESULTS]
# Builds the backend for the PyTorch of $PYTHON, and checks and times it on the GPU. It needs no
# network, and installs nothing outside the kit. Without a GPU it uses the stand-in CUDA runtime.
# The most important steps come first, and it ends after $LIMIT seconds at the latest.
set -euo pipefail

kit=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-$kit/results}"
results=$(cd "${1:-$kit/results}" && pwd)
python=${PYTHON:-python3} limit=${LIMIT:-540}
cd "$kit"

export OPAL_PREFIX=$kit/mpi PRTE_PREFIX=$kit/mpi PMIX_PREFIX=$kit/mpi MPI_HOME=$kit/mpi ZSTD_ROOT=$kit/mpi
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 CMAKE_GENERATOR=Ninja
# Otherwise a conda Python would bring its own linker, which does not fit the system's libraries.
export CXX=${CXX:-c++}
# The kit's UCX may be for another CUDA than the machine's, and would warn that it lacks that.
export UCX_WARN_INVALID_CONFIG=n

# An environment that sees the machine's packages first, and then the kit's.
"$python" -m venv --without-pip env
"$python" - "$kit/tools" >"$(echo env/lib/python*/site-packages)/outside.pth" <<'END'
import sys
for folder in [*filter(None, sys.path), sys.argv[1]]:
    print(f"import site; site.addsitedir({folder!a})")
END
export PATH=$kit/env/bin:$kit/mpi/bin:$PATH

failed=()
rm -f "$results/summary.txt"
step() {
  local name=$1 started=$SECONDS verdict=passed
  shift
  # Interrupted, pytest still reports.
  timeout --signal=INT --kill-after=15 "$((SECONDS < limit ? limit - SECONDS : 1))" "$@" \
    >"$results/$name" || { failed+=("$name") && verdict=FAILED; }
  echo "$name: $verdict in $((SECONDS - started)) s" | tee -a "$results/summary.txt"
}

step build.txt python -m pip install --no-index --no-deps --no-build-isolation --force-reinstall \
  --root-user-action=ignore ./backend
if ((${#failed[@]})); then
  cat "$results/build.txt"
  exit 1
fi

mapfile -t stand_in < <(python tests/backend/stand_in.py)
batch=(32 512)
if ((${#stand_in[@]})); then
  batch=(1 4)
  echo "PyTorch finds no GPU. These results are the stand-in's, and its times mean nothing." |
    tee "$results/no-gpu.txt"
fi

# The doctor runs by itself, and the other tests that are left out need namespaces or UCX's CUDA module.
left_out='doctor or across_hosts or as_slow_as_the_link or nccl_choice or (never_asks and ucx)'
# Most of a test's time goes into starting its ranks, so several run at once where there are cores.
workers=$(($(nproc) / 3))
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
run_tests() {
  step "$1.txt" python -m pytest "${@:2}" -v -m cuda -k "not ($left_out)" \
    -p xdist --dist worksteal -n $((workers < 6 ? workers : 6))
  tail -n 1 "$results/$1.txt"
}

run_tests training tests/backend/test_cuda_{training,memory}.py
step doctor.json pytorch-mpi doctor --gpu --json --timeout 90 "${stand_in[@]/#/--env=}"
for wait in host stream; do
  step "step-$wait.txt" pytorch-mpi run -n 2 --env "PYTORCH_MPI_DEVICE_WAIT=$wait" \
    "${stand_in[@]/#/--env=}" benchmarks/gpu_step.py "${batch[@]}"
  cat "$results/step-$wait.txt"
done
run_tests calls tests/backend/test_cuda_{values,streams,messages,as_nccl,failures,startup,staging}.py
run_tests libraries tests/backend/test_{training,cuda_libraries}.py
for way in mpi:host mpi:stream gloo:host; do
  step "bench-${way/:/-}.json" timeout 40 pytorch-mpi bench -n 2 --device cuda --backend "${way%:*}" \
    --operations all_reduce,broadcast --sizes 4,64K,1M,25M --samples 3 --json \
    --env "PYTORCH_MPI_DEVICE_WAIT=${way#*:}" "${stand_in[@]/#/--env=}"
done

echo "$SECONDS s in all. The results are in $results."
if ((${#failed[@]})); then
  echo "error: these steps failed: ${failed[*]}" >&2
  exit 1
fi
