#!/bin/sh
# Creates or updates the virtual environment of every `make` target. Usage: install.sh VENV [PYTHON]
set -eu

venv=$1
minimum_version=$(cat .python-version)
stamp=$venv/.installed

# Prints the base interpreter of the command $1, and fails unless its version is supported.
resolve_interpreter() {
    "$1" -c "
import sys
assert sys.version_info >= tuple(map(int, '$minimum_version'.split('.')))
print(sys._base_executable)" 2>/dev/null
}

find_interpreter() {
    for command in "$@"; do
        # Inside the checkout, pyenv's shims fail unless the version in .python-version is installed.
        resolve_interpreter "$command" || (cd / && resolve_interpreter "$command") || continue
        return 0
    done
    return 1
}

get_version() {
    "$1" -c "import sys; print(sys.version_info[:2])" 2>/dev/null
}

if [ -n "${2:-}" ]; then set -- "$2"; else set -- "python$minimum_version" python3 python3.15 python; fi
if ! python=$(find_interpreter "$@"); then
    echo "earmark needs Python $minimum_version or later (tried: $*). Install it, or set PYTHON=/path/to/python." >&2
    exit 1
fi

# The stamp is written last, so an interrupted install has none.
requirements_checksum=$(pwd -P | cat - pyproject.toml constraints.txt | cksum)
if [ -f "$stamp" ] && [ "$(get_version "$venv/bin/python")" = "$(get_version "$python")" ]; then
    [ "$(cat "$stamp")" = "$requirements_checksum" ] && exit 0
    rm "$stamp"
elif [ -f "$venv/pyvenv.cfg" ]; then
    rm -f "$stamp"
    "$python" -m venv --clear "$venv"
else
    "$python" -m venv "$venv"
fi

install_packages() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt "$@"
}

echo "Installing the dependencies into $venv. The first time, this takes a few minutes."
# Compiling every module takes longer than compiling the imported ones on first use.
install_packages --no-compile --editable ".[notebooks,test]"
# libreyolo requires the OpenCV build that links to a desktop's libGL. The headless build must overwrite it.
install_packages --force-reinstall --no-deps opencv-python-headless
echo "$requirements_checksum" >"$stamp"
