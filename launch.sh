#!/usr/bin/env bash
# Sets up .venv on first use, then runs a script under mpirun.
set -euo pipefail

usage() {
    cat <<USAGE
usage: launch.sh                            train the example on 4 ranks
       launch.sh [-n N] script.py [args...] run your script on N ranks (default 4)
       launch.sh --test [pytest args...]    run the tests, but for those marked slow

The environment is made in .venv beside this script, or in \$COLLECTIVES_VENV, with \$PYTHON (python3).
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

# install STAMP PIP-ARGUMENTS...: once, and again when the packaging or the C sources change.
install() {
    local stamp=$venv/.installed-$1 state
    shift
    state=$(cd "$root" && { pwd; cat setup.cfg setup.py constraints.txt comm/csrc/*/*; } | cksum)
    [[ -f $stamp && $(<"$stamp") == "$state" ]] && return
    echo "launch.sh: installing into $venv; the first time takes a few minutes" >&2
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv" >&2
    PYTHONWARNINGS=ignore "$venv/bin/pip" install --quiet --disable-pip-version-check \
        --constraint "$root/constraints.txt" "$@" >&2
    echo "$state" >"$stamp"
}

install run --editable "$root[mpich,torch]" scikit-learn
export PATH=$venv/bin:$PATH
if [[ $testing ]]; then
    install test --editable "$root[test]" 'cupy-cuda13x; sys_platform == "linux"'
    cd "$root"
    unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of ranks, and each would compile the package
    exec python -m pytest ${1+"$@"}
fi
[[ $# -gt 0 ]] || set -- "$root/examples/train.py"
exec mpirun -n "$ranks" python "$@"
