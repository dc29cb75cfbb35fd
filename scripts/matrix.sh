#!/usr/bin/env bash
# Builds one wheel, installs it beside each supported torch, and runs the suite against it.
#
#   scripts/matrix.sh [2.6 2.9 2.11 2.13 newest]
#
# It needs micromamba, for the Pythons and for the small CPU builds of old torches. The environments
# take over 12 GB, and are kept in $MATRIX_DIR for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
matrix_dir=${MATRIX_DIR:-$root/build/matrix}

# Sets the conda packages, and the pip requirements that go with that torch.
describe() {
  case $1 in
    2.6) conda=(python=3.10 'pytorch=2.6.0=cpu_generic*') pip=(torchao==0.10.0 'peft<0.19') ;;
    2.9) conda=(python=3.12 'pytorch=2.9.1=cpu_generic*') pip=(torchao==0.16.0) ;;
    2.11) conda=(python=3.12) pip=(torch==2.11.0 torchao==0.17.0) ;;
    2.13) conda=(python=3.11) pip=(torch==2.13.0) ;;
    newest) conda=(python=3.13) pip=(--upgrade torch) ;;
    *) echo "no such entry: $1" >&2 && exit 2 ;;
  esac
}

run_entry() {
  local prefix=$matrix_dir/$1 suite
  describe "$1"
  [ -x "$prefix/bin/python" ] || micromamba create -qy -p "$prefix" -c conda-forge "${conda[@]}" pip
  "$prefix/bin/python" -m pip install -q "${pip[@]}"
  "$prefix/bin/python" -m pip install -q "${wheel}[test]"
  "$prefix/bin/python" -m pip install -q --force-reinstall --no-deps "$wheel"

  # Everything but the package's sources, so that only the wheel can be imported.
  suite=$scratch/suite-$1
  mkdir "$suite"
  cp -r README.md CHANGELOG.md pyproject.toml benchmarks docs examples scripts test "$suite"
  rm "$suite"/test/test_{install,make}.py # They need the checkout, which `make test` covers.
  cd "$suite"
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH OMP_NUM_THREADS=1
  unset CI # Some tests are for one torch only, and say so by skipping.
  python -m torch_storage_ext info
  local status=0
  python -m pytest -q -n 2 --dist worksteal || status=1
  # The simulated device needs torch 2.9.
  [ "$1" = 2.6 ] || python -m pytest -q -n 2 --dist worksteal --sim-device || status=1
  return $status
}

command -v micromamba >/dev/null || { echo "the matrix needs micromamba on PATH" >&2 && exit 2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m build --outdir "$scratch" . >"$scratch/build.log" || { cat "$scratch/build.log" && exit 1; }
wheel=$(echo "$scratch"/*.whl)

[ $# -gt 0 ] || set -- 2.6 2.9 2.11 2.13 newest
failed=()
for entry in "$@"; do
  echo "=== torch $entry"
  # In the background only because a command on the left of || would run without `set -e`.
  run_entry "$entry" &
  wait $! || failed+=("$entry")
done
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}" && exit 1; }
echo "passed: $*"
