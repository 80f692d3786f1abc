#!/usr/bin/env bash
# Sets up .venv on first use, then runs a script under mpirun.
set -euo pipefail

usage() {
    cat <<USAGE
usage: launch.sh                            train the example on 4 ranks
       launch.sh [-n N] script.py [args...] run your script on N ranks (default 4)
       launch.sh --test [pytest args...]    run the tests, but for those marked slow

The environment is made in .venv beside this script, or in \$COLLECTIVES_VENV, with \$PYTHON (python3).
Where nvidia-smi finds a GPU, it also gets CuPy and NCCL.
USAGE
}

fail() { echo "launch.sh: $1" >&2; exit 2; }

# This script keeps to what macOS has too: bash 3.2, and no GNU options.
script=${BASH_SOURCE[0]}
[[ $script == /* ]] || script=$PWD/$script
while [[ -L $script ]]; do
    target=$(readlink "$script")
    [[ $target == /* ]] || target=${script%/*}/$target
    script=$target
done
root=$(cd -P "${script%/*}/" && pwd)
venv=${COLLECTIVES_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
ranks=4 testing=
case ${1:-} in
    -h | --help) usage; exit ;;
    --test) testing=yes; shift ;;
    -n)
        [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || fail "-n needs a number of ranks, not '${2:-}'"
        ranks=$2; shift 2 ;;
    -*) usage >&2; fail "unknown option $1" ;;
esac
[[ $testing || $# -eq 0 || $1 == -[mc] || -e $1 ]] || fail "no such script: $1"

has_cupy() { set -- "$venv"/lib/*/site-packages/cupy_cuda"$1"x-*; [[ -e $1 ]]; }

# The major version of CUDA to install for, if any. Each needs a driver and a compute capability.
cuda=
gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || gpus=
if has_cupy 12; then
    cuda=12 # newer drivers run it too, and the two versions' packages overwrite each other
elif [[ $gpus =~ ^([0-9]+)[0-9.]*,.([0-9]+)[.]([0-9]) ]]; then
    driver=${BASH_REMATCH[1]} capability=${BASH_REMATCH[2]}${BASH_REMATCH[3]}
    if ((driver >= 580 && capability >= 75)); then
        cuda=13
    elif ((driver >= 525 && capability >= 70)) && [[ $HOSTTYPE == x86_64 ]]; then
        cuda=12
        ! has_cupy 13 || fail "$venv is for CUDA 13, and this GPU needs 12: remove it, or set COLLECTIVES_VENV"
    else
        echo "launch.sh: pip has no torch for this GPU and driver (${BASH_REMATCH[0]}), so it installs for the CPU" >&2
    fi
fi
pins=$(<"$root/constraints.txt")
# The last torch whose default build is for CUDA 12.
[[ $cuda != 12 ]] || pins=${pins/torch==/# torch==}$'\n'torch==2.10.0

# install STAMP PIP-ARGUMENTS...: once, and again when the packaging or the C sources change.
install() {
    local stamp=$venv/.installed-$1 state
    shift
    state=$(cd "$root" && { pwd; cat setup.cfg setup.py constraints.txt comm/csrc/*/*; } | cksum)
    [[ -f $stamp && $(<"$stamp") == "$state" ]] && return
    echo "launch.sh: installing into $venv; the first time takes a few minutes" >&2
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv" >&2
    echo "$pins" >"$venv/constraints.txt"
    PYTHONWARNINGS=ignore "$venv/bin/pip" install --quiet --disable-pip-version-check \
        --constraint "$venv/constraints.txt" "$@" >&2
    echo "$state" >"$stamp"
}

install "run$cuda" --editable "$root[mpich,torch${cuda:+,cuda$cuda}]" scikit-learn
export PATH=$venv/bin:$PATH
if [[ $testing ]]; then
    install test --editable "$root[test]" "cupy-cuda${cuda:-13}x; sys_platform == 'linux'"
    cd "$root"
    unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of ranks, and each would compile the package
    exec python -m pytest ${1+"$@"}
fi
[[ $# -gt 0 ]] || set -- "$root/examples/train.py"
exec mpirun -n "$ranks" python "$@"
