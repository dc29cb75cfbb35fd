"""examples/dispatcher_ops.cpp: the storage ops as another C++ extension calls them."""

import os
import shlex
import subprocess

import torch
from torch.utils import cpp_extension

from support import ROOT, run_code

CALLER = """
#include <ATen/ops/ones.h>
#include <thread>

#include "dispatcher_ops.cpp"

extern "C" void call_on_a_thread_and_wait(uint64_t* answers) {
  std::thread([answers] {
    at::Tensor tensor = at::ones({2}), source = at::ones({4});
    answers[0] = example::storage_use_count(source);
    example::unsafe_set_storage_(tensor, source);
    answers[1] = example::storage_use_count(source);
    answers[2] = example::data_ptr(tensor);
    answers[3] = reinterpret_cast<uint64_t>(source.data_ptr());
  }).join();
}
"""


def test_another_extension_calls_the_ops_on_a_thread_whose_creator_holds_the_gil(tmp_path):
    source, library = tmp_path / "caller.cpp", tmp_path / "caller.so"
    source.write_text(CALLER)
    subprocess.run(
        [
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++20", "-DNDEBUG", "-shared", "-fPIC", "-pthread", f"-I{ROOT / 'examples'}"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-isystem{path}" for path in cpp_extension.include_paths()),
            *(f"-L{path}" for path in cpp_extension.library_paths()),
            *(source, "-lc10", "-ltorch_cpu", "-o", library),
        ],
        check=True,
    )
    run_code(
        f"""
        import ctypes
        import torch_storage_ext

        answers = (ctypes.c_uint64 * 4)()
        ctypes.PyDLL({str(library)!r}).call_on_a_thread_and_wait(answers)  # PyDLL keeps the GIL.
        count_before, count_after, address, expected_address = answers
        assert (count_before, count_after, address) == (1, 2, expected_address)
        """,
        timeout=120,
    )
