#!/usr/bin/env bash
# Builds the package, and checks and times it on a GPU. It needs no network, and its steps' time
# limits add up to less than 8 minutes. A step that fails does not stop the others.
#
#   bench/gpu_check.sh [WHEELS]        Runs it, with the wheels in that folder installed beside it.
#   bench/gpu_check.sh --fetch WHEELS  Online: downloads what a PyTorch image tends to lack.
#
# $PYTHON (python3) needs torch, pytest, scikit-build-core, pybind11 and CMake, and those of fastrl's
# dependencies that are not among the wheels. nvcc and compute-sanitizer must be on the PATH.
set -uo pipefail
python=${PYTHON:-python3}

if [ "${1:-}" = --fetch ]; then
    platforms=(--platform=manylinux{_2_28,_2_17,2014}_x86_64)
    exec "$python" -m pip download --quiet --only-binary=:all: --no-deps --python-version=3.12 \
        "${platforms[@]}" --dest "${2:?name a folder}" \
        gymnasium farama-notifications tyro docstring-parser typeguard tomli-w box2d pygame-ce
fi

wheels=()
if [ $# -gt 0 ]; then wheels=("$(realpath "$1")"/*.whl); fi
cd "$(dirname "$0")/.." || exit
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}

# Usage: step NAME SECONDS COMMAND...
step() {
    local name=$1 limit=$2 started=$SECONDS result=passed
    shift 2
    echo "== $name"
    timeout --kill-after=2 "$limit" "$@" || result="FAILED ($?)"
    echo "$name: $result in $((SECONDS - started)) s" >>"$work/results"
    [ "$result" = passed ]
}

conclude() {
    echo "== results, after $SECONDS s"
    cat "$work/results"
    ! grep -q FAILED "$work/results"
    exit
}

step build 150 "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
    --target "$work/site" -C cmake.define.FASTRL_CUDA=ON . "${wheels[@]}" || conclude
step info 20 "$python" -m fastrl info
# Without one, every test would be skipped, and so pass.
step "a usable GPU" 15 "$python" -c 'import torch; torch.ones(1, device="cuda").item()' || conclude

# Side by side, since none is timed. With torch's cache, a read past a tensor would go unseen.
tests=("$python" -m pytest --quiet -p no:cacheprovider -m gpu)
kernels=(tests/cuda/test_ops.py tests/cuda/test_training_kernels.py
    -k 'not (two_to_the_31 or current_stream or offered)')
step tests 130 "${tests[@]}" tests/cuda >"$work/tests.log" 2>&1 &
for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "compute-sanitizer $tool" 130 compute-sanitizer \
        --tool "$tool" --error-exitcode 1 --print-limit 5 --kernel-name kns=fastrl \
        "${tests[@]}" "${kernels[@]}" >"$work/$tool.log" 2>&1 &
done
wait
tail -n 60 "$work"/*.log

step lander 50 "$python" -m fastrl train --algo ppo --env LunarLander-v3 --device cuda --strict \
    --eval-episodes 20 --run-dir "$work/lander"
step GAE 25 "$python" bench/gae_bench.py --device cuda
step loss 25 "$python" bench/loss_bench.py --device cuda
step training 40 "$python" bench/gpu_train_bench.py
conclude
