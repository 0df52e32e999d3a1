#!/usr/bin/env bash
# Runs the tests.
# Usage: scripts/test.sh [pytest flags]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh dev
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts compiles torch and transformers again
exec .venv/bin/python -P -m pytest "$@"
