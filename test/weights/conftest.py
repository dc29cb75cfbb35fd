import sys
import warnings

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def parameters_move_in_place(request):
    """torch lets `parameter.data` change between the CPU and CUDA, but not for a new backend."""
    if not request.config.getoption("--sim-device"):
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl(
                "_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key
            )
    yield
    library._destroy()


@pytest.fixture(autouse=True)
def no_tables_of_bitsandbytes_are_left():
    """It keeps them on the device for good, where other tests would count them."""
    yield
    if "bitsandbytes" in sys.modules:
        sys.modules["bitsandbytes.backends.default.ops"]._get_4bit_quantize_bounds.cache_clear()
        sys.modules["bitsandbytes.backends.utils"]._code_4bit_cache.clear()
        sys.modules["bitsandbytes.functional"].name2qmap.clear()
