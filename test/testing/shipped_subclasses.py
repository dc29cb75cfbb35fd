"""How to wrap a tensor in each subclass that torch and torchao ship.

Run as a script, this prints the table in docs/checker.md, and each full report to stderr.
"""

import argparse
import functools
import sys
import time

import torch
import torch.distributed as dist

from torch_storage_ext.testing import check_subclass


@functools.cache
def one_rank_mesh():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return init_device_mesh("cpu", (1,))


def dtensor(tensor):
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(tensor, one_rank_mesh(), [Replicate()])


def masked(tensor):
    return torch.masked.masked_tensor(tensor, torch.ones_like(tensor, dtype=torch.bool))


def two_tensor(tensor):
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(tensor, tensor.clone())


def _weight(tensor):
    if not tensor.is_floating_point() or tensor.numel() == 0:
        raise ValueError("only weights are quantized")
    return tensor


def float8(tensor):
    from torchao.quantization import Float8Tensor

    return Float8Tensor.from_hp(_weight(tensor))


def int8(tensor):
    from torchao.quantization import Int8Tensor, PerTensor

    return Int8Tensor.from_hp(_weight(tensor), PerTensor())


def nf4(tensor):
    from torchao.quantization import to_nf4

    return to_nf4(_weight(tensor), block_size=tensor.numel(), scaler_block_size=1)


CLASSES = {
    "DTensor": dtensor,
    "MaskedTensor": masked,
    "TwoTensor": two_tensor,
    "Float8Tensor": float8,
    "Int8Tensor": int8,
    "NF4Tensor": nf4,
}
CHECKS = ["gradient", "serialization"]
KINDS = ["crash", "error", "value", "alias", "identity", "metadata", "version", *CHECKS]


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CLASSES, default=CLASSES)
    print_row("Class", "Calls compared", *KINDS)
    print("|---" * (2 + len(KINDS)) + "|")
    for name in parser.parse_args().only:
        start = time.perf_counter()
        report = check_subclass(CLASSES[name], checks=CHECKS)
        ops = [{f.op for f in report.findings if f.kind == kind} for kind in KINDS]
        print_row(name, f"{report.checked:,}", *(str(len(each)) for each in ops))
        seconds = time.perf_counter() - start
        print(
            f"{name} on torch {torch.__version__}, {seconds:.0f} s\n\n{report}\n", file=sys.stderr
        )
