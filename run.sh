#!/usr/bin/env bash
# Set up .venv if needed, then:  ./run.sh [flags] trains with cooper.py;  ./run.sh test [flags] runs the tests.
set -euo pipefail
cd "$(dirname "$0")"

needs=requirements.txt
[ "${1:-}" = test ] && needs=requirements-dev.txt
is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
if [ ! -e .venv/bin/python ]; then
    python="${PYTHON:-python3}"
    if ! is_recent "$python"; then
        echo "error: this needs Python 3.11 or newer, and $python is $("$python" -V 2>/dev/null || echo missing)." \
            "Name another, as in: PYTHON=python3.12 ./run.sh" >&2
        exit 1
    fi
    "$python" -m venv .venv
elif ! is_recent .venv/bin/python; then
    echo "error: this needs Python 3.11 or newer, and .venv has an older one. Move .venv away, and run this again." >&2
    exit 1
fi
export PATH="$PWD/.venv/bin:$PATH"
if ! cmp -s <(cat requirements*.txt) ".venv/installed-$needs"; then
    python -m pip --version >/dev/null 2>&1 || python -m ensurepip # an environment that uv made has no pip
    python -m pip install -r "$needs"
    cat requirements*.txt > ".venv/installed-$needs"
fi

if [ "${1:-}" = test ]; then
    exec python -m pytest "${@:2}"
fi
exec python cooper.py "$@"
