#!/usr/bin/env bash
# Runs the tests on the oldest or the newest versions that pyproject.toml allows, Python's too:
#   scripts/test_versions.sh oldest|newest FOLDER [PYTEST ARGUMENT...]
# FOLDER keeps the environment between calls. It needs uv.
set -euo pipefail
case "${1:-}" in
    oldest) python=3.11 resolution=lowest-direct ;;
    newest) python=3.13 resolution=highest ;;
    *) echo "usage: $0 oldest|newest FOLDER [PYTEST ARGUMENT...]" >&2 && exit 2 ;;
esac
folder="$(realpath -m "${2:?name a folder for the environment}")"
shift 2
cd "$(dirname "$0")/.."

[ -e "$folder/bin/python" ] || uv venv -q --seed --python "$python" "$folder"
uv pip install -q --python "$folder" --resolution "$resolution" --upgrade -e '.[dev]'
uv pip list -q --python "$folder" --format freeze | grep -iE '^(torch|numba|numpy|gymnasium|hydra-core|tensorboard)='
"$folder/bin/tensorboard" --version
exec "$folder/bin/python" -m pytest "$@"
