#!/usr/bin/env bash
# Compiles a C program and runs it on two ranks, over both messaging layers.
set -euo pipefail

# Containers build as root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
launch=(mpirun --timeout 120)

OMPI_CC=$CC mpicc tests/exchange.c -o exchange -ldl

for pml in ob1 ucx; do
  "${launch[@]}" -n 2 --mca pml "$pml" ./exchange host
done

said=$("${launch[@]}" -n 2 ./exchange host 2>&1)
if grep -Ei 'unable to open|libcuda' <<<"$said"; then
  echo "error: a plain run warns of components that cannot load"
  exit 1
fi

if [[ $(head -c 10000 /dev/zero | "${launch[@]}" -n 1 wc -c) != 10000 ]]; then
  echo "error: standard input does not reach rank 0 whole"
  exit 1
fi

# More ranks than cores start, and each may use every core.
cores=$(nproc)
seen=$("${launch[@]}" -n $((cores + 1)) nproc | sort -u)
if [[ $seen != "$cores" ]]; then
  echo "error: ranks may use $seen of $cores cores"
  exit 1
fi

"${launch[@]}" -n 2 --mca pml ob1 ./exchange "$GPU_TEST"
