#!/usr/bin/env bash
# Set up .venv if needed, then:  ./run.sh [flags] trains with cooper.py;  ./run.sh test [flags] runs the tests.
set -euo pipefail
cd "$(dirname "$0")"

needs=requirements.txt
[ "${1:-}" = test ] && needs=requirements-dev.txt
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
if ! cmp -s <(cat requirements*.txt) ".venv/installed-$needs"; then
    pip install -r "$needs"
    cat requirements*.txt > ".venv/installed-$needs"
fi

if [ "${1:-}" = test ]; then
    exec python -m pytest "${@:2}"
fi
exec python cooper.py "$@"
