#!/usr/bin/env bash
# Starts a router with a prefill and a decode worker.
# Usage: scripts/serve.sh [MODEL] [flags]
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")
"$scripts/install.sh"
exec "$scripts/../.venv/bin/splitserve" up "$@"
