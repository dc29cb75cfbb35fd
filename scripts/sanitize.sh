#!/usr/bin/env bash
# Runs the tests of the native code with AddressSanitizer and UndefinedBehaviorSanitizer (GCC, Linux).
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
compiler=${CXX:-c++}

# The flags are part of the binary's fingerprint, so the ordinary binary is left alone.
export TORCH_STORAGE_EXT_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# Python is not instrumented, so the runtime must come first, and libstdc++ before any throw.
preload="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
# Python and torch never free much of what they allocate; the tests look for our own leaks.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=1
export UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc OMP_NUM_THREADS=1

"$python" -c "from runpy import run_path; run_path('torch_storage_ext/_build.py')['ensure_binary']()"
# --capture=sys lets a report reach the terminal. The tests left out depend on malloc, which
# the sanitizer replaces, or count page faults, to which it adds its own.
run_tests() {
  LD_PRELOAD=$preload "$python" -m pytest -q --capture=sys \
    -k "not leak and not flat and not without_faults and not reuse_an_address and not bounds_the_resident" "$@"
}
run_tests "$@" test/test_storage*.py test/test_identity.py test/offload test/budget test/weights test/subclass
# Only an accelerator reaches the host tier, the pinned pool and the copy streams.
run_tests "$@" --sim-device test/offload test/budget test/weights
