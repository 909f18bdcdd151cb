# Sourced by the other scripts: `set_up EXTRA` makes .venv, installs safeops[EXTRA] and enters it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# pip would take a minute to compile every module. Python compiles and keeps the few that are used.
unset PYTHONDONTWRITEBYTECODE

set_up() {
    local venv=${SAFEOPS_VENV:-.venv} torch=${SAFEOPS_TORCH:-2.13.0}
    local stamp="$venv/installed-$1" wanted
    wanted="$torch $PWD $(cksum < pyproject.toml)"
    # `dev` holds every other extra.
    if ! grep -qsxF "$wanted" "$stamp" "$venv/installed-dev"; then
        echo "Setting up $venv with torch $torch."
        [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/pip" install --quiet --no-compile "torch==$torch" --editable ".[$1]"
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
