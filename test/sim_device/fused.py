"""A Llama's norm, gate, rotation and attention as opaque kernels, with Liger's habits.

The rotation works in place without saying so, and the gate's backward writes its results over what
it saved. Each function whose name ends in `_kernel` is one launch.
"""

import torch
import torch.nn.functional as F
from torch import nn

from .opaque import launch

aten = torch.ops.aten


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, epsilon):
        def norm_kernel(x, weight, y, factor):
            x = x.float()
            torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon, out=factor)
            y.copy_(x * factor * weight)

        y = torch.empty_like(x)
        factor = torch.empty((*x.shape[:-1], 1), dtype=torch.float32, device=x.device)
        launch(norm_kernel, reads=[x, weight], writes=[y, factor])
        ctx.save_for_backward(x, weight, factor)
        return y

    @staticmethod
    def backward(ctx, grad):
        def norm_backward_kernel(grad, x, weight, factor, x_grad, weight_grad):
            grad, unit = grad.float(), x * factor
            weight_grad.copy_((grad * unit).flatten(0, -2).sum(0))
            grad = grad * weight
            x_grad.copy_(factor * (grad - unit * (grad * unit).mean(-1, keepdim=True)))

        x, weight, factor = ctx.saved_tensors
        grads = torch.empty_like(x), torch.empty_like(weight)
        launch(norm_backward_kernel, reads=[grad, x, weight, factor], writes=grads)
        return *grads, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        def gate_kernel(gate, up, y):
            torch.mul(F.silu(gate), up, out=y)

        y = torch.empty_like(gate)
        launch(gate_kernel, reads=[gate, up], writes=[y])
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx, grad):
        def gate_backward_kernel(grad, gate, up):
            gate_grad = aten.silu_backward(grad * up, gate)
            torch.mul(grad, F.silu(gate), out=up)
            gate.copy_(gate_grad)

        gate, up = ctx.saved_tensors
        launch(gate_backward_kernel, reads=[grad], updates=[gate, up])
        return gate, up


def _rotate(query, key, cos, sin, direction):
    def rotation_kernel(cos, sin, *heads):
        cos, sin = cos.unsqueeze(1), direction * sin.unsqueeze(1)
        for x in heads:
            first, second = x.chunk(2, -1)
            x.copy_(x * cos + torch.cat([-second, first], -1) * sin)

    launch(rotation_kernel, reads=[cos, sin], updates=[query, key])
    return query, key


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, cos, sin):
        ctx.save_for_backward(cos, sin)
        return _rotate(query, key, cos, sin, direction=1)

    @staticmethod
    def backward(ctx, query_grad, key_grad):
        return *_rotate(query_grad, key_grad, *ctx.saved_tensors, direction=-1), None, None


def _attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def attention_kernel(query, key, value, output, logsumexp):
    if query.is_cpu:
        results = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True)
        output.copy_(results[0])
        logsumexp.copy_(results[1])
    else:  # No op gives the logsumexp on every device, so backward does without it.
        output.copy_(_attend(query, key, value))
        logsumexp.zero_()


def attention_backward_kernel(grad, query, key, value, output, logsumexp, *grads):
    if query.is_cpu:
        results = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, output, logsumexp, 0.0, True
        )
    else:
        leaves = [x.detach().requires_grad_() for x in (query, key, value)]
        unhooked = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
        with torch.enable_grad(), unhooked:
            results = torch.autograd.grad(_attend(*leaves), leaves, grad)
    for destination, result in zip(grads, results, strict=True):
        destination.copy_(result)


class Attention(torch.autograd.Function):
    """It is causal, and costs what the simulated device's own attention does."""

    @staticmethod
    def forward(ctx, query, key, value):
        output = torch.empty_like(query)
        logsumexp = torch.empty(query.shape[:-1], dtype=torch.float32, device=query.device)
        ctx.flops = 2 * query.numel() * key.size(-2)
        inputs = [query, key, value]
        launch(attention_kernel, reads=inputs, writes=[output, logsumexp], flops=ctx.flops)
        ctx.save_for_backward(*inputs, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx, grad):
        saved = ctx.saved_tensors
        grads = tuple(torch.empty_like(x) for x in saved[:3])
        launch(attention_backward_kernel, reads=[grad, *saved], writes=grads, flops=2.5 * ctx.flops)
        return grads


class FusedNorm(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.weight, self.epsilon = norm.weight, norm.variance_epsilon

    def forward(self, x):
        return Norm.apply(x, self.weight, self.epsilon)


class FusedMLP(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x):
        return self.down_proj(Gate.apply(self.gate_proj(x), self.up_proj(x)))


class FusedAttention(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.head_dim = attention.head_dim
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            self.add_module(name, getattr(attention, name))

    def forward(self, hidden_states, position_embeddings, **_):
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        output = Attention.apply(*Rotation.apply(query, key, *position_embeddings), value)
        return self.o_proj(output.transpose(1, 2).flatten(2)), None


def fuse(llama):
    """Gives transformers' Llama these kernels, in place. It then ignores attention masks."""
    for layer in llama.model.layers:
        layer.self_attn = FusedAttention(layer.self_attn)
        layer.mlp = FusedMLP(layer.mlp)
        layer.input_layernorm = FusedNorm(layer.input_layernorm)
        layer.post_attention_layernorm = FusedNorm(layer.post_attention_layernorm)
    llama.model.norm = FusedNorm(llama.model.norm)
    return llama
