"""examples/finetune.py, on a small model of the default one's family, and its comparison."""

import re

import pytest
import torch
import transformers

from comparison.modes import PLAIN, budget_mode
from comparison.results import (
    MIB,
    Run,
    Series,
    Step,
    append_run,
    read_runs,
    table,
)
from support import ROOT, run_code, run_python

DEMO = ROOT / "examples" / "finetune.py"


def losses(output):
    return [float(loss) for loss in re.findall(r"^step .* loss (\S+)$", output, re.MULTILINE)]


def table_rows(output):
    """Each mode's cells, by the column's name."""
    lines = [line for line in output.splitlines() if line.startswith("| ")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_demo_trains_on_the_users_text_and_ends_with_the_table(model_folder, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("A storage is a run of bytes that tensors view.\r\n" * 3, encoding="utf-16")
    arguments = "--model", model_folder, "--text", text, "--steps", 4
    output = run_python(DEMO, *arguments).stdout
    assert re.search(r"Using --memory \d+MiB", output)
    assert len(losses(output)) == 4
    assert losses(output) == sorted(set(losses(output)), reverse=True)
    assert output.splitlines()[-1].startswith("| budget")
    rows = table_rows(output)
    assert [(mode, row["gradients"], bool(row["limit"])) for mode, row in rows.items()] == [
        ("plain", "identical", False),
        ("checkpointing", "identical", False),
        ("block pool + checkpointing", "identical", False),
        ("budget 0.55x, offload=False", "identical", True),
        ("budget 0.30x", "identical", True),
    ]


def test_demo_falls_back_to_random_weights_and_names_bad_input(tmp_path):
    (tmp_path / "empty.txt").touch()
    process = run_code(
        f"""
        import sys
        sys.path.insert(0, {str(DEMO.parent)!r})
        import finetune
        from comparison import language

        language.DEFAULT_SHAPE["num_hidden_layers"] = 1
        finetune.compare = finetune.table = lambda *arguments, **keywords: ""
        for line in ("--text nowhere.txt", "--model ./nowhere", "--text empty.txt",
                     "--memory 2GiBB", "--steps 1 --length 16 --memory 1MiB"):
            sys.argv[1:] = line.split()
            try:
                finetune.main()
            except SystemExit:
                pass
        """,
        env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)},
        cwd=tmp_path,
    )
    assert "Using random weights of the same shape" in process.stdout
    assert len(losses(process.stdout)) == 1
    for message in ("cannot read nowhere.txt", "cannot load ./nowhere", "at least two tokens"):
        assert message in process.stderr
    assert re.search(r"argument --memory: limit must be .* not '2GiBB'", process.stderr)
    assert "within its limit of 1.0 MiB" in process.stderr


def test_a_stored_table_takes_peak_and_gradients_from_all_steps_and_time_from_timed_ones(tmp_path):
    def step(peak_mib, seconds, digest="same"):
        return Step(peak_mib * MIB, seconds, 0.0, 0, 0, 3 * MIB, 5 * MIB, digest)

    plain = Series(PLAIN, None, [step(100, 9)], [step(80, 2)])
    budget = Series(budget_mode(0.5), 50 * MIB, [step(60, 90, "other")], [step(20, 3)])
    runs = [Run("model", threads, "2.6", [plain, budget]) for threads in (1, 2)]
    for run in runs:
        append_run(tmp_path / "runs.jsonl", run)
    assert read_runs(tmp_path / "runs.jsonl") == runs
    assert table_rows(table([plain, budget]))["budget 0.50x"] == {
        "mode": "budget 0.50x",
        "limit": "50 OVER",
        "peak": "60 (0.60x)",
        "steady peak": "20 (0.25x)",
        "step": "3.00 s (1.50x)",
        "written": "3",
        "recomputed": "5",
        "gradients": "DIFFERENT",
    }
