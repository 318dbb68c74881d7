#!/usr/bin/env bash
# Check every CUDA-only path against the plain one, and time it. Needs no network.
# Uses $PYTHON, else the checkout's environment, else python3. With --cpu, runs the parts that need no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    [ -x .venv/bin/python ] && PYTHON=.venv/bin/python
fi
exec "$PYTHON" -m benchmarks.gpu_check "$@"
