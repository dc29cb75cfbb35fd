"""Whatever code does with the logits of a chunked loss, it gets plain torch's results."""

import contextlib
import copy
import functools
import io
import pickle
import weakref

import numpy
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from integrations.checks import lean_budget
from integrations.language_models import (
    LogitsWatch,
    assert_close,
    gradients,
    make_batch,
    make_model,
    step,
)
from torch_storage_ext.integrations.transformers import chunked_loss

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|torch)")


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


def z_loss(logits):
    return logits.logsumexp(-1).square().mean()


def with_penalty(block, penalty):
    model = make_model("gemma2")
    with block(model):
        output = model(**make_batch())
    (output.loss + penalty(output.logits)).backward()
    return gradients(model)


@pytest.mark.parametrize(
    "penalty", [z_loss, lambda logits: checkpoint(z_loss, logits, use_reentrant=False)]
)
def test_loss_of_ones_own_after_the_block_is_chunked(penalty, tmp_path):
    with LogitsWatch() as watch, lean_budget(tmp_path):
        chunked = with_penalty(chunked_loss, penalty)
    assert 0 < watch.most_tokens <= 4
    assert_close(chunked, with_penalty(contextlib.nullcontext, penalty))


def test_loss_of_ones_own_that_needs_all_the_logits_warns():
    def penalty(logits):
        return logits.std(1).mean()

    with pytest.warns(RuntimeWarning, match="was not chunked, because `std` needs all the logits"):
        chunked = with_penalty(chunked_loss, penalty)
    assert_close(chunked, with_penalty(contextlib.nullcontext, penalty))


def test_loss_of_no_tokens_is_zero():
    model, batch = make_model(), make_batch()
    mask = torch.zeros_like(batch["labels"], dtype=torch.bool)
    with chunked_loss(model):
        logits = model(batch["input_ids"]).logits
        loss = functional.cross_entropy(logits[mask], batch["labels"][mask], reduction="sum")
    loss.backward()
    assert loss == 0
    assert not any(each.any() for each in gradients(model).values())


def test_reading_a_few_tokens_computes_only_those():
    model = make_model().requires_grad_(False)
    with chunked_loss(model):
        logits = model(**make_batch()).logits
    with FlopCounterMode(display=False) as counter:
        last = logits[:, -1].tolist()
    assert counter.get_total_flops() == 2 * len(last) * model.lm_head.weight.numel()
    torch.testing.assert_close(torch.tensor(last), model(**make_batch()).logits[:, -1])


def test_hook_on_the_head_can_read_the_logits():
    model, seen = make_model(), []
    model.lm_head.register_forward_hook(lambda _, args, logits: seen.append(logits.max().item()))
    assert_close(step(model, chunked_loss(model)), step(model))
    assert seen[0] == pytest.approx(seen[1])


def test_generation_inside_the_block():
    model, prompt = make_model("gemma2").eval(), make_batch()["input_ids"].repeat(4, 1)
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    generate = functools.partial(model.generate, prompt, **settings)
    with chunked_loss(model):
        generated = generate()
    assert {type(each) for each in generated.logits} == {torch.Tensor}  # None holds the head.
    assert torch.equal(torch.stack(generated.logits), torch.stack(generate().logits))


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


def swap_by_assignment(parameter, value):
    parameter.data = value


def swap_by_copy(parameter, value):
    parameter.data.copy_(value)


@pytest.mark.parametrize("swap", [swap_by_assignment, swap_by_copy])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("length", [3, 13])
def test_teacher_whose_weights_were_swapped_in(swap, is_frozen, length):
    def run(block):
        model, tokens = make_model("phi"), make_batch(length=length)["input_ids"]
        model.lm_head.requires_grad_(not is_frozen)
        students = {each: each.detach().clone() for each in model.parameters()}
        with block(model):
            for parameter, value in students.items():
                swap(parameter, value.roll(1, 0))
            with torch.no_grad():
                teacher = model(tokens).logits
            for parameter, value in students.items():
                swap(parameter, value)
            student = model(tokens).logits
            loss = functional.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="sum")
        loss.backward()
        return {"loss": loss.detach(), "lm_head": model.lm_head.weight.grad, "teacher": teacher}

    assert_close(run(chunked_loss), run(contextlib.nullcontext))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data.copy_(weight.roll(1, 1)),
        lambda weight: weight.data[5, 3].add_(1),
    ],
)
def test_logits_that_can_no_longer_be_computed_raise(write, dtype):
    model = make_model().to(dtype).requires_grad_(False)
    with chunked_loss(model):
        logits = model(**make_batch()).logits
        write(model.lm_head.weight)
        for read in (logits.sum, logits.tolist, lambda: (logits * 2).argmax(-1)):
            with pytest.raises(RuntimeError, match="has been written to since the forward pass"):
                read()


def test_backward_that_can_no_longer_compute_the_logits_raises():
    model, teacher = make_model(), make_model().requires_grad_(False)
    with chunked_loss(model), chunked_loss(teacher):
        loss = functional.mse_loss(*(each(**make_batch()).logits for each in (model, teacher)))
    teacher.lm_head.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="has been written to since the forward pass"):
        loss.backward()


def test_logits_outlive_a_write_to_the_heads_input_and_bias():
    model, inputs = make_model("phi").requires_grad_(False), []
    expected = model(**make_batch()).logits
    model.lm_head.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    with chunked_loss(model):
        logits = model(**make_batch()).logits
    for each in (*inputs, model.lm_head.bias):
        each.data.zero_()
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, logits: logits.retain_grad(),
        lambda loss, logits: logits.register_hook(print),
        lambda loss, logits: torch.autograd.grad(loss, logits, materialize_grads=True),
        lambda loss, logits: torch.autograd.grad(loss, [logits], allow_unused=True),
        lambda loss, logits: (loss.backward(inputs=[logits]), logits.grad),
    ],
)
def test_gradient_of_the_logits_is_refused(ask):
    model = make_model()
    with chunked_loss(model):
        output = model(**make_batch())
    with pytest.raises(RuntimeError, match="their gradient never exists in one piece"):
        ask(output.loss, output.logits)


def test_replacing_the_data_is_refused():
    model = make_model()
    with chunked_loss(model):
        logits = model(**make_batch()).logits
    with pytest.raises(RuntimeError, match=r"`data` of the logits .* cannot be replaced"):
        logits.data = logits.data * 20


def through_data(logits):
    plain = torch.empty(0)
    plain.data = logits
    return plain


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)),
        lambda logits: torch.from_dlpack(logits),
        lambda logits: torch.empty(0).set_(logits),
        lambda logits: logits.share_memory_(),
        lambda logits: logits.as_subclass(torch.Tensor),
        lambda logits: torch.asarray(logits, copy=True),
        lambda logits: torch.nn.Parameter(logits),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: copy.copy(logits),
        through_data,
    ],
)
def test_way_around_the_dispatcher_gives_the_values_or_raises(convert):
    model = make_model()
    with chunked_loss(model):
        logits = model(**make_batch()).logits.detach()
    with contextlib.suppress(RuntimeError, BufferError):
        assert torch.allclose(convert(logits), model(**make_batch()).logits, atol=1e-5)


def test_change_of_layout_in_place_is_refused():
    model = make_model()
    with chunked_loss(model), pytest.raises(RuntimeError, match="`unsqueeze_` cannot change"):
        model(**make_batch()).logits.unsqueeze_(0)


def test_loss_alone_keeps_no_hidden_state_alive():
    model = make_model()
    with chunked_loss(model):
        output = model(**make_batch())
    loss, hidden = output.loss, weakref.ref(output.logits.recipe.tensors()[0])
    del output
    assert loss.requires_grad
    assert hidden() is None
