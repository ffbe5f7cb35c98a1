#!/usr/bin/env bash
# Runs the tests that use transformers on several of its releases, with the library that is built in the checkout.
#
#   tests/transformers_matrix.sh [RELEASE]...    such as 5.27
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- 5.{17..27}

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
uv venv --quiet "$environment"

failed=0
for release in "$@"; do
  uv pip install --quiet --python "$environment" --requirements pyproject.toml \
    torch==2.11.0 "transformers==$release.*" peft pytest
  echo "== transformers $release"
  PYTHONPATH=$PWD/python "$environment/bin/python" -m pytest -q -rf --disable-warnings -k 'test_hf or transformers' \
    tests/python/test_{hf*,*_transformers,cli_bench}.py || failed=1
done
exit $failed
