#!/usr/bin/env bash
# Start, resume, inspect or stop a sweep. See docs/sweeps.md, or run this with --help.
#   launch/sweep.sh configs/sweeps/tiny.yaml [status | stop] [--wait] [key=value ...]
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
python=${PYTHON:-${VIRTUAL_ENV:-${CONDA_PREFIX:-$root/.venv}}/bin/python}
if ! command -v "$python" >/dev/null; then
    echo "error: there is no Python at $python. Activate an environment, or set PYTHON." >&2
    exit 1
fi

# The root takes the working directory's place on the path, as it does for train.py.
exec "$python" -P -c 'import sys; sys.path.insert(0, sys.argv.pop(1)); from oneloop.launch.sweep import main; main()' \
    "$root" "$@"
