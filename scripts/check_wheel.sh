#!/bin/sh
# Builds the wheel, installs it alone outside the checkout, and runs the public functions there. Usage: check_wheel.sh PYTHON
set -eu

repository=$(cd "$(dirname "$0")/.." && pwd)
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cd "$directory"

"$1" -m venv venv
venv/bin/python -m pip wheel --quiet --no-deps "$repository"
venv/bin/python -m pip install --quiet --no-compile earmark-*.whl
venv/bin/python -I "$repository/tests/check_installed.py"
