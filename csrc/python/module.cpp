#include <torch/csrc/utils/object_ptr.h>

#include "bindings.h"
#include "convert.h"

PyMODINIT_FUNC PyInit__C() {
  using namespace tse::python;
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "torch_storage_ext._C", nullptr, -1};
  HANDLE_TH_ERRORS
  THPObjectPtr module(checked(PyModule_Create(&definition)));
  add_functions(module.get(), storage_functions());
  add_functions(module.get(), aliasing_functions());
  add_functions(module.get(), wrapper_functions());
  add_functions(module.get(), view_functions());
  add_functions(module.get(), arena_functions());
  add_functions(module.get(), offload_functions());
  add_weights(module.get());
  add_engine(module.get());
  add_blocks(module.get());
  add_regions(module.get());
  return module.release();
  END_HANDLE_TH_ERRORS
}
