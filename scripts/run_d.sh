#!/usr/bin/env bash
# Starts a decode worker, which joins run_router.sh.
# Usage: scripts/run_d.sh [MODEL] [flags]
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")
"$scripts/install.sh"
exec "$scripts/../.venv/bin/splitserve" worker --role decode "$@"
