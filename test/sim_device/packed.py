"""Frozen weights in 4 bits, with bitsandbytes' habits.

An opaque kernel unpacks the whole weight in each pass, and an ordinary matrix product uses it. The
packed weight is kept on the context, so autograd saves nothing.
"""

import torch
import torch.nn.functional as F
from torch import nn

from .opaque import launch

BLOCK = 64  # This many weights share a scale.
_ZERO = 8  # The code for a weight of 0. The others are up to 7 steps from it.


class PackedLinear(nn.Module):
    """Stands for a `Linear` with no bias."""

    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.dtype = linear.weight.dtype
        blocks = linear.weight.detach().float().view(-1, BLOCK)
        scales = blocks.abs().amax(1, keepdim=True) / (_ZERO - 1)
        high, low = ((blocks / scales).round() + _ZERO).to(torch.uint8).chunk(2, 1)
        self.weight = nn.Parameter(high * 16 + low, requires_grad=False)
        self.register_buffer("scales", scales)

    def unpacked(self):
        def unpack_kernel(codes, scales, weight):
            steps = torch.cat([codes >> 4, codes & 15], 1).float().sub_(_ZERO)
            weight.view(-1, BLOCK).copy_(steps.mul_(scales))

        shape = self.out_features, self.in_features
        weight = torch.empty(shape, dtype=self.dtype, device=self.weight.device)
        launch(unpack_kernel, reads=[self.weight, self.scales], writes=[weight])
        return weight

    def forward(self, x):
        return PackedProduct.apply(x, self)


class PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return F.linear(x, layer.unpacked())

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.layer.unpacked(), None


def pack_base_layers(model):
    """Packs the frozen weight under each of peft's adapters, in place."""
    for module in list(model.modules()):
        if isinstance(getattr(module, "base_layer", None), nn.Linear):
            module.base_layer = PackedLinear(module.base_layer)
    return model
