"""Classes for the simulated device. Importing them adds that device to torch."""

import sim_device
from testing.planted import aten
from torch_storage_ext import WrapperTensor

sim_device.load()


class OnDevice(WrapperTensor):
    pass


@OnDevice.implements(aten.sin.default)
def wrong_on_the_device_only(func, tensor):
    return NotImplemented if tensor.is_cpu else tensor.cos()


@OnDevice.implements(aten.tanh_backward.default)
def wrong_backward(func, gradient, result):
    return gradient * 1
