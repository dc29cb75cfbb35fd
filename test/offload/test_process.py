"""Forks, interrupts and exits. Each case has a process of its own."""

import sys
import textwrap

import pytest

from support import run_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

PRELUDE = """
import os, threading, torch, torch_storage_ext as tse
from offload_support import chain, count_lost_interrupts, spill_files

torch.set_num_threads(1)
directory = os.environ["SPILL_DIRECTORY"]
offloader = tse.ActivationOffloader(directory=directory)
x = torch.randn(1 << 17, requires_grad=True)
(expected,) = torch.autograd.grad(chain(x, 12), x)

def forward():
    with offloader:
        return chain(x, 12)

def check(loss):
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
"""


def run(code, directory):
    env = {"SPILL_DIRECTORY": str(directory), "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    process = run_code(PRELUDE + textwrap.dedent(code), env=env, timeout=120)
    assert process.stderr == ""
    return process.stdout


def test_dataloader_forks_during_transfers(tmp_path):
    run(
        """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return torch.ones(1 << 17), len(spill_files(directory))

        for _ in range(8):
            loss = forward()
            for batch, open_files in torch.utils.data.DataLoader(Data(), num_workers=1):
                assert batch.sum() == 1 << 17 and open_files == 0
            check(loss)
        """,
        tmp_path,
    )


def test_forked_child_trains_by_itself_and_cannot_read_its_parents_files(tmp_path):
    run(
        """
        stop = threading.Event()

        def keep_busy():
            while not stop.is_set():
                forward()

        thread = threading.Thread(target=keep_busy)
        thread.start()
        for _ in range(8):
            loss = forward()
            offloader.synchronize()
            if (child := os.fork()) == 0:
                try:
                    loss.grad_fn.next_functions[0][0]._saved_self
                except RuntimeError as error:
                    assert "forked from" in str(error)
                    before = offloader.stats.bytes_restored
                    own = forward()
                    offloader.synchronize()
                    own.grad_fn.next_functions[0][0]._saved_self
                    os._exit(0 if offloader.stats.bytes_restored > before else 2)
                os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
            check(loss)
        stop.set()
        thread.join()
        """,
        tmp_path,
    )


def test_every_interrupt_arrives_and_spoils_no_later_step(tmp_path):
    output = run(
        """
        def step():
            loss = forward()
            offloader.synchronize()
            check(loss)

        other_graph = forward()
        print(count_lost_interrupts(step, 300, within_seconds=0.02))
        check(other_graph)
        """,
        tmp_path,
    )
    assert output == "0\n"


def test_exit_with_live_graphs_and_writes_in_flight_is_clean(tmp_path):
    run("losses = [forward() for _ in range(4)]\noffloader.__enter__()", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_training_goes_on_after_the_main_thread_has_ended(tmp_path):
    output = run(
        """
        def late():
            threading.main_thread().join()
            loss = forward()
            offloader.synchronize()
            check(loss)
            print("done")

        check(forward())
        threading.Thread(target=late).start()
        """,
        tmp_path,
    )
    assert output == "done\n"


def test_no_interrupt_leaves_a_block_open(tmp_path):
    output = run(
        """
        import contextlib, random, signal
        from torch_storage_ext.compat import trl

        model = torch.nn.Sequential(torch.nn.Identity())
        model.add_module("head", torch.nn.Identity())
        managers = [offloader, tse.MemoryBudget(), trl.get_act_offloading_ctx_manager(model)]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        choose, left_open = random.Random(0), 0
        for manager in managers * 300:
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-5, 3e-4))
                while True:
                    with manager:
                        with manager.paused(), trl.NoOpManager():
                            model(x)
            torch.func.grad(torch.sin)(torch.ones(()))  # Raises if any hooks are still set.
            left_open += manager._engine.is_entered() or bool(model.head._forward_hooks)
        check(forward())
        print(left_open)
        """,
        tmp_path,
    )
    assert output == "0\n"
