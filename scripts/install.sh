#!/usr/bin/env bash
# Makes .venv and installs splitserve into it, unless that is done already. The other scripts call this first.
# Usage: scripts/install.sh [EXTRA]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

stamp=".venv/installed-${1:-base}"
wanted=$({ pwd -P; cat pyproject.toml constraints.txt; } | cksum)
[[ -x .venv/bin/splitserve && -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

find_python() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$candidate" && return
    done
    echo "splitserve needs Python 3.11 or newer; install it, or set PYTHON to its path" >&2
    return 1
}
python=$(find_python)

# Scripts that start together take turns. The lock stays with descriptor 9; macOS has no flock command.
mkdir -p .venv
exec 9>.venv/install.lock
"$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
[[ -x .venv/bin/splitserve && -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

echo "Installing splitserve into .venv; later starts skip this." >&2
.venv/bin/python -m pip --version >/dev/null 2>&1 || "$python" -m venv .venv
.venv/bin/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt --editable ".${1:+[$1]}" >&2
echo "$wanted" | tee .venv/installed-base >"$stamp"
