#!/usr/bin/env bash
# Runs the tests.
# Usage: scripts/test.sh [pytest flags]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh dev
exec .venv/bin/python -P -m pytest "$@"
