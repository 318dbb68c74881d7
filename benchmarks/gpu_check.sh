#!/usr/bin/env bash
# The first run on a GPU: correctness, speed beside TRL, and memory, in one report. Needs no network. See --help.
# Uses $PYTHON, else the checkout's environment, else python3. --cpu rehearses it with small models.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    [ -x .venv/bin/python ] && PYTHON=.venv/bin/python
fi
exec "$PYTHON" -m benchmarks.gpu_check "$@"
