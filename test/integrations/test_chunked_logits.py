"""Whatever code does with the logits of a chunked loss, it gets plain torch's results."""

import contextlib
import copy
import io
import random
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from integrations.language_models import assert_close, gradients, make_batch, make_model, step
from torch_storage_ext.integrations.transformers import chunked_loss

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|torch)")
WORDS = 7


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden = nn.Parameter(torch.randn(2, 6, 8))
        self.head = nn.Linear(8, WORDS)
        self.temperature = nn.Parameter(torch.tensor(1.3))
        self.shift = nn.Parameter(torch.randn(1, WORDS))
        self.double()

    def get_output_embeddings(self):
        return self.head

    def forward(self):
        return self.head(self.hidden.sin())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copies):
        return x.clone() if copies else x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def without_gradients(op):
    return lambda x, model: torch.no_grad()(op)(x)


def written(write):
    return lambda x, model: (write(x), x)[1]


OPS = [
    lambda x, model: x * 0.5,
    lambda x, model: 2 - x,
    lambda x, model: -x / model.temperature,
    lambda x, model: torch.add(model.shift, x, alpha=2),
    lambda x, model: torch.tanh(x / 2) * 2,
    lambda x, model: x * x.sigmoid(),
    lambda x, model: x.clamp(min=-0.5),
    lambda x, model: x.to(torch.float64, copy=True),
    lambda x, model: x.type_as(x),
    lambda x, model: x.contiguous(),
    lambda x, model: x.clone(),
    lambda x, model: x.detach(),
    lambda x, model: x.reshape(-1, WORDS),
    lambda x, model: x.view(1, -1, WORDS),
    lambda x, model: x.unsqueeze(0),
    lambda x, model: x[..., :-1, :],
    lambda x, model: x[..., 1:, :] - x[..., :-1, :],
    lambda x, model: x[::2],
    lambda x, model: x[-1],
    lambda x, model: x[torch.tensor([0, 0, -1])],
    lambda x, model: x[torch.arange(x.shape[:-1].numel()).view(x.shape[:-1]) % 3 != 1],
    lambda x, model: x[..., torch.arange(WORDS).flip(0)],
    lambda x, model: x.transpose(0, -2),
    lambda x, model: x.unbind()[0],
    lambda x, model: x.expand(2, *x.shape),
    lambda x, model: x * torch.arange(x.shape[-2]).unsqueeze(-1),
    lambda x, model: x.mul_(model.temperature),
    lambda x, model: x.__itruediv__(3),
    lambda x, model: x.__iadd__(model.shift),
    lambda x, model: Reverse.apply(x, True),
    lambda x, model: Reverse.apply(x, False),
    without_gradients(lambda x: x * 2),
    without_gradients(lambda x: x.add_(1).mul_(2)),
    written(lambda x: x.argmax()),
    written(lambda x: x[..., 0, :].mul_(2)),
    written(lambda x: x.__setitem__((..., 2), -1.0)),
    written(lambda x: torch._foreach_mul_([x], 2)),
    # Autograd misses these two. If one hits a saved tensor, plain torch's own gradient is wrong.
    written(lambda x: x.data.mul_(2)),
    written(lambda x: x.detach().mul_(2)),
    written(lambda x: x.detach().numpy().__imul__(2)),
]


def run_program(seed, block):
    """Applies random ops to random earlier results, and scores some of those."""
    choice, model = random.Random(seed), Head()
    with block(model):
        values = [model()]
        for _ in range(choice.randint(1, 5)):
            values.append(choice.choice(OPS)(choice.choice(values[-2:]), model))
        loss = 0
        for logits in values[-1], choice.choice(values):
            logits = logits.reshape(-1, WORDS)
            losses = functional.cross_entropy(
                logits,
                torch.arange(len(logits)) % WORDS,
                choice.choice([None, torch.arange(1.0, WORDS + 1).double()]),
                ignore_index=choice.choice([-100, 1]),
                reduction=choice.choice(["mean", "sum", "none"]),
                label_smoothing=choice.choice([0.0, 0.1]),
            )
            loss = loss + losses.sin().sum()
    if torch.is_grad_enabled():
        loss.backward()
    read = {str(number): each.detach() + 0 for number, each in enumerate(values) if each.numel()}
    return {"loss": loss.detach(), **read, **gradients(model)}


def check_programs(seeds, block=chunked_loss):
    compared = 0
    for seed in seeds:
        try:
            plain = run_program(seed, contextlib.nullcontext)
        except (RuntimeError, IndexError):
            continue
        try:
            assert_close(run_program(seed, block), plain, 1e-10)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        compared += 1
    return compared


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_random_programs(mode):
    with mode():
        assert check_programs(range(300)) > 200


def test_random_programs_under_a_budget(tmp_path):
    budget = tse.MemoryBudget(0, min_bytes=0, directory=tmp_path)

    @contextlib.contextmanager
    def block(model):
        with budget, chunked_loss(model):
            yield

    assert check_programs(range(100), block) > 60


def saved_and_loaded(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits.argmax(-1),
        lambda logits: logits[:, -1].softmax(-1),
        lambda logits: logits[1, 2, 3].item(),
        lambda logits: float(f"{logits[1, 2, 3]:.3f}"),
        lambda logits: logits.tolist(),
        lambda logits: numpy.asarray(logits.detach().cpu()),
        lambda logits: torch.cat([logits, logits]),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: float(repr(logits).removeprefix("tensor([[[").partition(",")[0]),
        saved_and_loaded,
    ],
)
def test_logits_can_be_read(read, device):
    model, batch = make_model("gemma2").to(device), make_batch(device)
    with chunked_loss(model):
        logits = model(**batch).logits
    actual, expected = (read(each) for each in (logits, model(**batch).logits))
    torch.testing.assert_close(torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu())


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_loss_of_ones_own_on_top_of_the_models(is_checkpointed):
    def run(block):
        def penalty(logits):
            return logits.logsumexp(-1).square().mean()

        model = make_model("gemma2")
        with block(model):
            output = model(**make_batch())
        if is_checkpointed:
            (output.loss + checkpoint(penalty, output.logits, use_reentrant=False)).backward()
        else:
            (output.loss + penalty(output.logits)).backward()
        return gradients(model)

    assert_close(run(chunked_loss), run(contextlib.nullcontext))


def test_hook_on_the_head_can_read_the_logits():
    model, seen = make_model(), []
    model.lm_head.register_forward_hook(lambda _, args, logits: seen.append(logits.max().item()))
    assert_close(step(model, chunked_loss(model)), step(model))
    assert seen[0] == pytest.approx(seen[1])


def test_generation_inside_the_block():
    model, prompt = make_model("gemma2").eval(), make_batch()["input_ids"]
    with chunked_loss(model):
        generated = model.generate(prompt, max_new_tokens=3)
    assert torch.equal(generated, model.generate(prompt, max_new_tokens=3))


@pytest.mark.parametrize("steps_inside", [False, True])
def test_logits_are_right_after_the_optimizer_has_changed_the_head(steps_inside):
    model = make_model("phi")
    expected = model(**make_batch()).logits
    with contextlib.ExitStack() as block:
        block.enter_context(chunked_loss(model))
        output = model(**make_batch())
        if not steps_inside:
            block.close()
        output.loss.backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad  # Autograd sees nothing of this.
        torch.testing.assert_close(output.logits + 0, expected)


def test_logits_that_can_no_longer_be_computed_raise():
    model = make_model().requires_grad_(False)
    with chunked_loss(model):
        logits = model(**make_batch()).logits
    model.lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="has been written to since the forward pass"):
        logits.sum()


@pytest.mark.parametrize(("method", "args"), [("retain_grad", ()), ("register_hook", (print,))])
def test_gradient_of_the_logits_is_refused(method, args):
    model = make_model()
    with chunked_loss(model):
        logits = model(**make_batch()).logits
    with pytest.raises(RuntimeError, match=f"`{method}` cannot be used on the logits"):
        getattr(logits, method)(*args)


def test_change_of_layout_in_place_is_refused():
    model = make_model()
    with chunked_loss(model), pytest.raises(RuntimeError, match="`unsqueeze_` cannot change"):
        model(**make_batch()).logits.unsqueeze_(0)


def test_loss_alone_keeps_no_hidden_state_alive():
    model, watched = make_model(), []
    model.lm_head.register_forward_pre_hook(lambda _, args: watched.append(weakref.ref(args[0])))
    with chunked_loss(model):
        loss = model(**make_batch()).loss
    assert loss.requires_grad
    assert watched[0]() is None
