#!/usr/bin/env bash
# Starts the router alone, for run_p.sh and run_d.sh to join.
# Usage: scripts/run_router.sh [MODEL] [flags]
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")
"$scripts/install.sh"
exec "$scripts/../.venv/bin/splitserve" router "$@"
