#!/usr/bin/env bash
# Installs the last commit in each way that users do, into clean environments outside the checkout, and trains in each.
#
#   tests/install_matrix.sh [SOURCE:PYTHON:TORCH]...
#
# SOURCE is wheel, sdist or git, PYTHON a version that uv can find, and TORCH a version or "newest".
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
(($#)) || set -- wheel:3.10:2.11.0 wheel:3.13:newest sdist:3.12:2.11.0 git:3.11:newest

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
git clone --quiet "$repository" checkout
uv build --quiet --out-dir dist checkout
rm -rf checkout
declare -A sources=(
  [wheel]=$(echo "$work"/dist/*.whl) [sdist]=$(echo "$work"/dist/*.tar.gz) [git]="git+file://$repository")
du -h dist/*

for row in "$@"; do
  IFS=: read -r source python torch <<<"$row"
  [[ $torch == newest ]] && requirement=torch || requirement="torch==$torch"
  uv venv --quiet --clear --python "$python" environment
  uv pip install --quiet --python environment --reinstall-package foveal "${sources[$source]}" "$requirement"
  environment/bin/foveal train --steps 8 >train.log 2>&1 || { cat train.log; exit 1; }
  environment/bin/python -c "import platform, torch
print(f'== $source passed on Python {platform.python_version()} with PyTorch {torch.__version__}')"
done
