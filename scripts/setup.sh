# Sourced by the other scripts: `set_up EXTRA` makes .venv, installs safeops[EXTRA] and enters it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

set_up() {
    local venv=${SAFEOPS_VENV:-.venv} torch=${SAFEOPS_TORCH:-2.13.0}
    local stamp="$venv/installed-$1" wanted
    wanted="$torch $PWD $(cksum < pyproject.toml)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Setting up $venv with torch $torch."
        [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/pip" install --quiet "torch==$torch" --editable ".[$1]"
        echo "$wanted" > "$stamp"
    fi
    PATH="$(cd "$venv" && pwd)/bin:$PATH"
}

# A CUDA build of torch brings Triton, and takes several GB.
set_up_with_triton() {
    local torch=${SAFEOPS_TORCH:-2.11.0}
    SAFEOPS_VENV=${SAFEOPS_VENV:-.venv-$torch} SAFEOPS_TORCH=$torch set_up test
}

run_tests() {
    pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadgroup "$@"
}
