"""The libraries that people train with, each with its own checkpointing left on."""

import socket

import bitsandbytes
import diffusers
import peft
import pytest
import torch
import transformers

import torch_storage_ext as tse
from offload_support import Plain, assert_identical
from sim_device.stacks import Stack
from support import ROOT, run_python

DIFFUSERS_RUNS = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="diffusers needs a newer torch"
)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "use_cache": False,
}


def language_model(model):
    stack = Stack(model.train(), 2, 32)
    stack.set_checkpointing(True)
    tokens = stack.tokens()
    layer = next(each for each in model.modules() if type(each).__name__.endswith("DecoderLayer"))
    return model, layer.input_layernorm, lambda: stack.loss(tokens)


def qlora(directory):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(directory)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory, quantization_config=nf4, device_map="cpu"
    )
    assert isinstance(model.model.layers[0].mlp.up_proj, type(bitsandbytes.nn.Linear4bit(64, 64)))
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    return language_model(peft.get_peft_model(model, config))


def experts(directory):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, num_experts_per_tok=2)
    return language_model(transformers.MixtralForCausalLM(config))


def diffusion(directory):
    model = diffusers.UNet2DModel(
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        dropout=0.1,
    )
    model.enable_gradient_checkpointing()
    images = torch.randn(2, 3, 16, 16)
    watched = model.down_blocks[0].resnets[0].norm1
    return model, watched, lambda: model(images, 10).sample.square().mean()


@pytest.mark.parametrize("make", [qlora, experts, pytest.param(diffusion, marks=DIFFUSERS_RUNS)])
def test_layers_run_once_if_all_fits_with_the_same_gradients(make, tmp_path):
    (model, watched, compute_loss), runs = make(tmp_path), []
    watched.register_forward_pre_hook(lambda *_: runs.append(1))

    def step(context):
        torch.manual_seed(0)
        model.zero_grad()
        runs.clear()
        with context:
            loss = compute_loss()
        loss.backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    expected = step(Plain())
    assert len(runs) == 2
    for limit, count in [(None, 1), (0, 2)]:
        budget = tse.MemoryBudget(limit, min_bytes=1024, directory=tmp_path)
        for _ in range(2):
            assert_identical(step(budget), expected)
            assert len(runs) == count


def test_ranks_of_ddp_and_fsdp2_may_choose_differently():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    process = run_python(
        *f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}".split(),
        *("--master-addr", "127.0.0.1", ROOT / "test" / "budget" / "region_ranks.py"),
        env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
    )
    assert process.stdout.count("has finished") == 2
