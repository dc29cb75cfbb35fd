import sys

import pytest


@pytest.fixture(autouse=True)
def no_tables_of_bitsandbytes_are_left():
    """It keeps them on the device for good, where other tests would count them."""
    yield
    if "bitsandbytes" in sys.modules:
        sys.modules["bitsandbytes.backends.default.ops"]._get_4bit_quantize_bounds.cache_clear()
        sys.modules["bitsandbytes.backends.utils"]._code_4bit_cache.clear()
        sys.modules["bitsandbytes.functional"].name2qmap.clear()
