"""Random programs on the logits of a chunked loss. The oracle is the same program without it."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from integrations.language_models import assert_close, gradients
from torch_storage_ext.integrations._loss import logits as lazy_logits
from torch_storage_ext.integrations.transformers import chunked_loss

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|torch)")
WORDS = 7


class Head(nn.Module):
    """With 5 tokens, a trained head's logits are smaller than its weight, and are not put off."""

    def __init__(self, tokens=(2, 6), trains_head=True):
        super().__init__()
        torch.manual_seed(0)
        self.hidden = nn.Parameter(torch.randn(*tokens, 5))
        self.head = nn.Linear(5, WORDS).requires_grad_(trains_head)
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


def numbered(shape):
    return torch.arange(torch.Size(shape).numel()).view(shape)


def labels(x):
    return numbered(x.shape[:-1]) * 3 % x.shape[-1]


def without_gradients(op):
    return lambda x, model: torch.no_grad()(op)(x)


def written(write):
    return lambda x, model: (write(x), x)[1]


def unseen(write):
    """Where such a write hits a saved tensor, plain torch must raise, and not be wrong itself."""
    return written(lambda x: (write(x), torch.autograd.graph.increment_version(x)))


def teachers(x, model):
    """Other logits of the same model, for which other weights are swapped in."""
    kept = model.head.weight.data
    model.head.weight.data = kept.flip(0)
    with torch.no_grad():
        logits = model()
    model.head.weight.data = kept
    return x - logits


def with_changed_operand(x, model):
    operand = numbered(x.shape).double().cos()
    result = x + operand
    operand.data.zero_()
    return result


# From logits to logits.
CHUNKED_OPS = [
    lambda x, model: x * 0.5,
    lambda x, model: 2 - x,
    lambda x, model: -x / model.temperature,
    lambda x, model: torch.add(model.shift, x, alpha=2),
    lambda x, model: torch.tanh(input=x / 2) * 2,
    lambda x, model: x * x.sigmoid(),
    lambda x, model: x.detach().cos() * x,
    lambda x, model: x.clamp(min=-model.temperature),
    lambda x, model: torch.where(x > 0, x, x.exp() - 1),
    lambda x, model: x.masked_fill(numbered(x.shape) % 5 == 0, -3.0),
    lambda x, model: x * (numbered(x.shape[:-1]).unsqueeze(-1) * model.temperature).sin(),
    lambda x, model: x.log_softmax(-1),
    lambda x, model: functional.softmax(x.transpose(0, -1), dim=0).transpose(0, -1),
    lambda x, model: (x.mT.contiguous() * model.shift.T).mT,
    lambda x, model: x - x.logsumexp(-1, keepdim=True),
    lambda x, model: x.cumsum(-1),
    lambda x, model: torch.stack([x, x.sin()], 1).logsumexp(1),
    lambda x, model: x.to(torch.float64, copy=True),
    lambda x, model: x.type_as(x),
    lambda x, model: x.contiguous(),
    lambda x, model: x.clone(),
    lambda x, model: x.detach(),
    lambda x, model: x.data,
    lambda x, model: x.reshape(-1, WORDS),
    lambda x, model: x.view(1, -1, WORDS),
    lambda x, model: x.unsqueeze(0),
    lambda x, model: x[None, ..., :-1, :],
    lambda x, model: x[..., 1:, :] - x[..., :-1, :],
    lambda x, model: x[..., 1:],
    lambda x, model: x[::2],
    lambda x, model: x[:0],
    lambda x, model: x[-1],
    lambda x, model: x[torch.tensor([0, 0, -1])],
    lambda x, model: x[numbered(x.shape[:-1]) % 3 != 1],
    lambda x, model: x[numbered(x.shape[:-1]) < 0],
    lambda x, model: x[..., torch.arange(WORDS).flip(0)],
    lambda x, model: x.transpose(0, -2),
    lambda x, model: x.unbind()[0],
    lambda x, model: x.split(2, dim=-2)[-1],
    lambda x, model: x.narrow(-2, -2, 2),
    lambda x, model: x.index_select(1, torch.tensor([1, 0])),
    lambda x, model: x.clone().mul_(model.temperature),
    lambda x, model: written(lambda x: x.__setitem__((..., [2, 4]), -1.0))(x * 2, model),
    without_gradients(lambda x: x * 2),
    teachers,
    with_changed_operand,
]
OTHER_OPS = [
    lambda x, model: x.mul_(model.temperature),
    lambda x, model: x.__itruediv__(3),
    lambda x, model: x.__iadd__(model.shift),
    lambda x, model: x.expand(2, *x.shape),
    lambda x, model: x.mT,
    lambda x, model: x - x.mean(0),
    lambda x, model: torch.stack([x, -x]),
    lambda x, model: torch.cat([x, -x]),
    lambda x, model: Reverse.apply(x, True),
    lambda x, model: Reverse.apply(x, False),
    lambda x, model: checkpoint(torch.sin, x, use_reentrant=False),
    without_gradients(lambda x: x.add_(1).mul_(2)),
    written(lambda x: x.argmax()),
    written(lambda x: x[0].tolist()),
    written(lambda x: x[..., 0, :].mul_(2)),
    written(lambda x: x[..., 1].sub_(2)),
    written(lambda x: x.__setitem__((..., 2), -1.0)),
    written(lambda x: x.__setitem__(0, 0.5)),
    written(lambda x: torch._foreach_mul_([x], 2)),
    written(lambda x: x.detach().mul_(2)),
    unseen(lambda x: x.data.mul_(2)),
    unseen(lambda x: x.detach().numpy().__imul__(2)),
]


def class_loss(function, x, target, choice):
    """With the words in the second dimension, and random settings."""
    settings = {
        "weight": choice.choice([None, torch.arange(1.0, x.shape[-1] + 1).double()]),
        "reduction": choice.choice(["mean", "sum", "none"]),
    }
    if target.is_floating_point():
        target = target.movedim(-1, min(x.dim() - 1, 1))
    else:
        settings["ignore_index"] = choice.choice([-100, 1])
    if function is functional.cross_entropy:
        settings["label_smoothing"] = choice.choice([0.0, 0.1])
    return function(x.movedim(-1, min(x.dim() - 1, 1)), target, **settings)


def flat(x):
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


# From logits to a few numbers.
SCORES = [
    lambda x, choice: class_loss(functional.cross_entropy, flat(x), labels(flat(x)), choice),
    lambda x, choice: class_loss(functional.cross_entropy, x, labels(x), choice),
    lambda x, choice: class_loss(functional.cross_entropy, x, (2 * x).softmax(-1), choice),
    lambda x, choice: class_loss(functional.nll_loss, x.log_softmax(-1), labels(x), choice),
    lambda x, choice: x.log_softmax(-1).gather(-1, labels(x).unsqueeze(-1)),
    lambda x, choice: x.take_along_dim(labels(x).unsqueeze(-1), dim=-1),
    lambda x, choice: flat(x)[numbered(labels(flat(x)).shape), labels(flat(x)) - x.shape[-1]],
    lambda x, choice: torch.logsumexp(x, dim=-1).square(),
    lambda x, choice: x.argmax(-1).double() + x.max(dim=-1).values,
    lambda x, choice: x.topk(2)[0] + x.mT.norm(2, -2).unsqueeze(-1),
    lambda x, choice: x[..., 2].mean() + x[..., [1, 3]].sum(),
    lambda x, choice: x.square().mean((0, -1)),
    lambda x, choice: (x > 0).sum().double() + x.detach().max(),
    lambda x, choice: torch.distributions.Categorical(logits=x).entropy(),
    lambda x, choice: torch.distributions.Categorical(logits=x).log_prob(labels(x)),
    lambda x, choice: functional.mse_loss(x, numbered(x.shape).double().sin()),
    lambda x, choice: functional.kl_div(
        x.log_softmax(-1), (x.detach() / 2).softmax(-1), reduction="batchmean"
    ),
]


def run_program(seed, block, ops):
    """Applies random ops to random earlier results, and scores some of those."""
    choice = random.Random(seed)
    model = Head(choice.choice([(2, 6), (2, 6), (1, 5)]), trains_head=choice.random() < 0.7)
    values = []

    def forward():
        inner = random.Random(seed + 1)
        found = [model()]
        for _ in range(inner.randint(1, 5)):
            found.append(inner.choice(ops)(inner.choice(found[-2:]), model))
        values[:] = values or found
        scores = [inner.choice(SCORES)(each, inner) for each in (found[-1], inner.choice(found))]
        return sum(each.sin().sum() for each in scores)

    is_region = choice.random() < 0.2 and ops is CHUNKED_OPS
    with block(model):
        loss = checkpoint(forward, use_reentrant=False) if is_region else forward()
    if torch.is_grad_enabled():
        loss.backward()
    return {"loss": loss.detach(), **gradients(model)}, values


def outcome(results, values):
    return results | {str(i): x.detach().flip(0) for i, x in enumerate(values) if x.numel()}


def check_programs(seeds, ops, block=chunked_loss):
    compared = 0
    for seed in seeds:
        try:
            plain = outcome(*run_program(seed, contextlib.nullcontext, ops))
        except (RuntimeError, IndexError, ValueError):
            continue
        try:
            assert_close(outcome(*run_program(seed, block, ops)), plain, 1e-10)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        compared += 1
    return compared


@pytest.mark.filterwarnings("ignore:A part of the loss was not chunked")
class TestRandomPrograms:
    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
    def test_with_any_op(self, mode):
        with mode():
            assert check_programs(range(120), CHUNKED_OPS + OTHER_OPS * 2) > 90

    def test_under_a_budget(self, tmp_path):
        budget = tse.MemoryBudget(0, min_bytes=0, directory=tmp_path)

        @contextlib.contextmanager
        def block(model):
            with budget, chunked_loss(model):
                yield

        assert check_programs(range(300, 330), CHUNKED_OPS, block) > 20
        assert check_programs(range(330, 360), CHUNKED_OPS + OTHER_OPS, block) > 20


@pytest.mark.parametrize(
    ("op", "score"),
    [(op, SCORES[1]) for op in CHUNKED_OPS] + [(CHUNKED_OPS[0], score) for score in SCORES],
)
def test_work_that_goes_token_by_token_is_chunked(op, score, monkeypatch):
    def run(block):
        model = Head()
        with block(model):
            loss = score(op(model(), model), random.Random(1)).sin().sum() + model.temperature
        loss.backward()
        return {"loss": loss.detach(), **gradients(model)}

    monkeypatch.setattr(lazy_logits._Memory, "fill", lambda _: pytest.fail("the logits were read"))
    assert_close(run(chunked_loss), run(contextlib.nullcontext), 1e-10)
