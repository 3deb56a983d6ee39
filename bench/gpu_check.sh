#!/usr/bin/env bash
# Builds the package, and times and checks it on a GPU. It needs no network, and its steps' time
# limits add up to less than 10 minutes. A step that fails does not stop the others. The exit status
# is 0 only if every step passed, every bar was met and every peer ran.
#
#   bench/gpu_check.sh [PART] [WHEELS]  Runs it, with the wheels in that folder installed beside it.
#                                       PART is benchmarks or tests, which then gets all the time.
#   bench/gpu_check.sh --fetch WHEELS   Online: downloads what a PyTorch image tends to lack.
#
# $PYTHON (python3) needs torch, pytest, scikit-build-core, pybind11 and CMake, and those of
# fastrl's dependencies that are not among the wheels. nvcc and compute-sanitizer must be on the
# PATH. The wheels bring rsl_rl and Stable-Baselines3. JAX with CUDA is too large to carry, so that
# peer runs only if $PYTHON already has it and optax.
set -uo pipefail
python=${PYTHON:-python3}

if [ "${1:-}" = --fetch ]; then
    platforms=(--platform=manylinux{_2_28,_2_17,2014}_x86_64)
    exec "$python" -m pip download --quiet --only-binary=:all: --no-deps --python-version=3.12 \
        "${platforms[@]}" --dest "${2:?name a folder}" \
        gymnasium farama-notifications tyro docstring-parser typeguard tomli-w box2d pygame-ce \
        stable-baselines3 'rsl-rl-lib~=6.1' tensordict 'pyvers<0.3' gitpython gitdb smmap
fi

# With a part left out, the other's time limits grow to fill the same 10 minutes.
part=all benchmark_percent=100 test_seconds=115
case ${1:-} in
benchmarks | tests) part=$1 benchmark_percent=140 test_seconds=380 && shift ;;
esac
if [ $# -gt 1 ] || { [ $# = 1 ] && [ ! -d "$1" ]; }; then
    echo "usage: $0 [benchmarks | tests] [FOLDER_OF_WHEELS]" >&2
    exit 2
fi

wheels=()
if [ $# -gt 0 ]; then wheels=("$(realpath "$1")"/*.whl); fi
cd "$(dirname "$0")/.." || exit
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
# rsl_rl imports GitPython, which otherwise refuses to load on a machine without git.
export GIT_PYTHON_REFRESH=quiet

# Usage: step NAME SECONDS COMMAND...
step() {
    local name=$1 limit=$2 started=$SECONDS result=passed
    shift 2
    echo "== $name"
    timeout --kill-after=2 "$limit" "$@" || result="FAILED ($?)"
    echo "$name: $result in $((SECONDS - started)) s" >>"$work/results"
    [ "$result" = passed ]
}

# Usage: benchmark SECONDS SCRIPT
benchmark() {
    step "$2" $(($1 * benchmark_percent / 100)) "$python" "bench/$2" --device cuda 2>&1 |
        tee "$work/output"
    # The verdicts are repeated at the end, where the tests' output cannot bury them.
    grep -E 'time for|bar:|NOT RUN|do not count' "$work/output" |
        sed -E 's/ +/ /g; s/^ ?/    /' >>"$work/results"
}

conclude() {
    echo "== results, after $SECONDS s"
    cat "$work/results"
    ! grep -qE 'FAILED|MISSED|NOT RUN' "$work/results"
    exit
}

step build 165 "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
    --target "$work/site" -C cmake.define.FASTRL_CUDA=ON . "${wheels[@]}" || conclude
step info 20 "$python" -m fastrl info
# Without one, every test would be skipped, and so pass.
step "a usable GPU" 15 "$python" -c 'import torch; torch.ones(1, device="cuda").item()' || conclude

# These come first, so that a run that is cut short still has its figures.
if [ "$part" != tests ]; then
    benchmark 50 gpu_solve_bench.py
    benchmark 55 gpu_train_bench.py
    benchmark 40 gpu_population_bench.py
    benchmark 35 gpu_tensor_env_bench.py
    benchmark 50 gpu_sac_bench.py
    benchmark 25 gae_bench.py
    benchmark 25 loss_bench.py
fi
if [ "$part" = benchmarks ]; then conclude; fi

# Side by side, since none is timed. With torch's cache, a read past a tensor would go unseen.
tests=("$python" -m pytest --quiet -p no:cacheprovider -m gpu)
kernels=(tests/cuda/test_ops.py tests/cuda/test_training_kernels.py tests/cuda/test_fused_kernels.py
    -k 'not (two_to_the_31 or current_stream or offered)')
step tests "$test_seconds" "${tests[@]}" tests/cuda >"$work/tests.log" 2>&1 &
for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "compute-sanitizer $tool" "$test_seconds" \
        compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 5 \
        --kernel-name kns=fastrl "${tests[@]}" "${kernels[@]}" >"$work/$tool.log" 2>&1 &
done
wait
tail -n 60 "$work"/*.log
conclude
