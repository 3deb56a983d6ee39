#!/usr/bin/env bash
# Installs the committed tree in each way that a user might, each into a clean environment outside
# the checkout, and lands the lunar lander there. It takes 10 to 15 minutes on two cores.
#
# No environment gets an MPI library, and each says whether it finds one of the machine's.
# $TORCH is installed first; the default is the release that the checks use.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Usage: check NAME PIP_ARGUMENT
check() {
    echo "== $1"
    python3 -m venv --clear env
    env/bin/pip install --quiet "${TORCH:-torch==2.13.0}"
    env/bin/pip install --quiet --no-cache-dir "$2"
    env/bin/fastrl info | grep -E '^(SIMD|CUDA|mpiexec)'
    env/bin/python -c 'import mpi4py.MPI' 2>/dev/null && echo "an MPI library" || echo "no MPI library"
    rm -rf run
    env/bin/fastrl train --algo ppo --env LunarLander-v2 --device cuda --run-dir run | tail -n 2
    env/bin/python -c 'import json; assert json.load(open("run/summary.json"))["eval_return_mean"] >= 200'
}

# Prints a PATH with the same programs, except for nvcc.
path_without_nvcc() {
    local folder kept=()
    while IFS= read -r -d : folder; do
        if [ -x "$folder/nvcc" ]; then
            local links
            links=$(mktemp -d -p "$work")
            ln -s "$folder"/* "$links"
            rm "$links/nvcc"
            folder=$links
        fi
        kept+=("$folder")
    done <<<"$PATH:"
    (IFS=:; echo "${kept[*]}")
}

git clone --quiet "$checkout" source
python3 -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source

check "the wheel, which is built from the sdist" dist/*.whl
check "a git URL" "git+file://$checkout"
unset CUDACXX CUDA_PATH
PATH=$(path_without_nvcc) check "the sdist, without nvcc" dist/*.tar.gz
env/bin/fastrl info | grep 'without CUDA kernels' >/dev/null
echo "== all have landed"
