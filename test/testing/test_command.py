import json
import sys
from types import SimpleNamespace

import pytest

from support import run_code, run_python
from testing.planted import Boxed, aten
from torch_storage_ext.__main__ import main
from torch_storage_ext.testing._baseline import Baseline, Entry

FAULTY = "testing.planted:Faulty"
T_WORKS = "t functional supported\nt inplace supported\nt method supported\n"
SPLIT, SIN = Entry("split", "functional", "alias"), Entry("sin", "out", "value")


@pytest.fixture
def check(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["torch_storage_ext", "check", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "baseline.txt"


def test_json_is_alone_on_stdout_and_findings_fail_the_command(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "from testing.planted import Faulty\n"
        "print('importing')\n"
        "def wrap(tensor):\n"
        "    print('wrapping', flush=True)\n"
        "    return Faulty(tensor)\n"
    )
    command = "-m torch_storage_ext check noisy:wrap --ops t,floor --json --repros out"
    process = run_python(*command.split(), cwd=tmp_path, check=False)
    assert process.returncode == 1, process.stderr
    report = json.loads(process.stdout)
    assert report["unsupported"] == ["floor"]
    finding = next(f for f in report["findings"] if f["op"] == "t")
    assert (finding["variant"], finding["kind"], finding["new"]) == ("functional", "alias", True)
    assert (tmp_path / "out" / "t-functional-alias.py").read_text() == finding["repro"]


def test_only_findings_outside_the_baseline_fail(check, path):
    assert check(FAULTY, "--ops", "t", "--baseline", path, "--update-baseline")[0] == 0
    assert path.read_text().splitlines()[2:] == [
        "t functional alias",
        "t method alias",
        *T_WORKS.splitlines(),
    ]

    path.write_text(path.read_text() + "t inplace crash\n")
    status, out, _ = check(FAULTY, "--ops", "t", "--baseline", path)
    assert status == 0
    assert "to remove: t inplace crash" in out
    assert "0 new findings, 2 known" in out

    status, out, _ = check(FAULTY, "--ops", "t", "contiguous", "--baseline", path)
    assert status == 1
    assert "identity: a new object is returned" in out
    assert "alias:" not in out


def test_update_keeps_comments_and_the_ops_that_did_not_run(check, path):
    path.write_text(
        "# Ours.\n\nview out crash\n# Upstream.\nt method alias  # Soon.\nt inplace crash\n# End.\n"
    )
    status, out, _ = check(FAULTY, "--ops", "t", "--baseline", path, "--update-baseline")
    assert (status, out.splitlines()[-1]) == (0, f"{path}: 1 added, 1 removed")
    assert path.read_text() == (
        "# Ours.\n\nt functional alias\n# Upstream.\nt method alias  # Soon.\n"
        f"view out crash\n{T_WORKS}# End.\n"
    )


class Fickle(Boxed):
    refuses = staticmethod(lambda func, tensor: False)

    @classmethod
    def compute(cls, func, args, kwargs):
        if cls.refuses(func, args[0]):
            raise NotImplementedError("no longer")
        return super().compute(func, args, kwargs)


@pytest.fixture
def fickle(monkeypatch):
    """The command's name for `Fickle`."""
    monkeypatch.setitem(sys.modules, "fickle", SimpleNamespace(Fickle=Fickle))
    return "fickle:Fickle"


@pytest.mark.parametrize(
    "refuses",
    [
        lambda func, tensor: func is aten.sum.default,
        lambda func, tensor: func is aten.sum.default and tensor.dim() == 0,
        lambda func, tensor: True,
    ],
    ids=["one op", "some calls of one op", "every op"],
)
def test_op_that_worked_for_the_baseline_and_is_refused_now_fails(
    check, path, fickle, monkeypatch, refuses
):
    command = [fickle, "--ops", "sum,t", "--baseline", path]
    assert check(*command, "--update-baseline")[0] == 0
    monkeypatch.setattr(Fickle, "refuses", staticmethod(refuses))
    status, out, _ = check(*command)
    assert status == 1
    assert "sum functional: NotImplementedError: no longer" in out


def test_refusal_that_the_baseline_has_seen_does_not_fail(check, path, fickle, monkeypatch):
    path.write_text("sum functional supported\nt functional supported\nmm gradient supported\n")
    monkeypatch.setattr(Fickle, "refuses", staticmethod(lambda func, tensor: tensor.dim() != 1))
    command = [fickle, "--ops", "sum,t", "--samples-per-op", "20", "--baseline", path]
    status, out, _ = check(*command, "--json")
    assert status == 1
    assert {"op": "sum", "variant": "functional"} in json.loads(out)["no_longer_supported"]
    assert check(*command, "--update-baseline")[0] == 0
    assert {"mm gradient supported", "sum functional partly-supported"} < set(
        path.read_text().splitlines()
    )
    assert check(*command)[0] == 0


def test_findings_of_a_check_stay_in_the_baseline_until_that_check_runs(check, path):
    command = ["testing.planted:Doubled", "--ops", "tanh", "--baseline", path]
    command += ["--unwrap", "testing.planted:Doubled.read"]
    assert check(*command, "--update-baseline")[0] == 0
    status, out, _ = check(*command, "--checks", "gradient")
    assert status == 1
    assert "gradient: backward gives wrong values" in out
    check(*command, "--checks", "gradient", "--update-baseline")
    before = path.read_text()
    assert "tanh functional gradient" in before
    check(*command, "--update-baseline")
    assert path.read_text() == before


def test_run_that_read_no_values_does_not_pass_even_with_its_findings_in_the_baseline(check, path):
    command = ["testing.planted:SwappedInt4.quantize", "--ops", "sin"]
    assert check(*command)[0] == 1
    path.write_text("sin functional value\nsin out value\nsin out_empty value\n")
    status, _, err = check(*command, "--baseline", path)
    assert status == 2
    assert "could read the values of no call" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["planted"], "expected MODULE:FUNCTION"),
        (["planted.py:wrap"], "expected MODULE:FUNCTION"),
        (["nowhere:wrap"], "No module named 'nowhere'"),
        (["testing.planted:wrap"], "has no attribute 'wrap'"),
        (["testing.planted:os"], "not a function"),
        ([FAULTY, "--dtype", "real"], "--dtype must name a torch dtype"),
        ([FAULTY, "--checks", "gradient,speed"], "unknown check 'speed'"),
        ([FAULTY, "--device", "gpu"], "unknown device 'gpu'"),
        ([FAULTY, "--ops", ","], "ops is empty"),
        ([FAULTY, "--update-baseline"], "needs --baseline"),
        ([FAULTY, "--baseline", "absent.txt"], "--update-baseline creates it"),
        ([FAULTY, "--baseline", "absent/b.txt", "--update-baseline"], "folder absent does not"),
    ],
)
def test_misuse_is_one_line_and_status_2(check, arguments, message):
    status, out, err = check(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) == 1


def test_module_that_exits_when_it_is_imported_does_not_pass(check, tmp_path, monkeypatch):
    (tmp_path / "a_script.py").write_text("import sys\nsys.exit(0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert check("a_script:wrap") == (2, "", "error: cannot load a_script:wrap: SystemExit: 0\n")


def test_unexpected_error_is_status_2_and_not_the_status_of_a_finding(check, monkeypatch):
    class Unpicklable:
        def __call__(self, tensor):
            return tensor

        def __reduce__(self):
            raise KeyError("no way to pickle this")

    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(wrap=Unpicklable()))
    status, out, err = check("mine:wrap", "--ops", "t", "--device", "cuda")
    assert (status, out) == (2, "")
    assert "KeyError: 'no way to pickle this'" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_baseline_is_read_as_people_write_it(path, encoding, newline):
    lines = ["split functional alias", "", "# déjà vu", " sin\tout  value # why ", "sin out value"]
    path.write_bytes(newline.join(lines).encode(encoding))
    assert list(Baseline.read(path).entries) == [SPLIT, SIN]


def test_rewriting_an_unchanged_baseline_changes_no_byte(path):
    data = b"# caf\xe9\r\n\r\n# a\r\nsin out value  # b\r\n\r\nsplit functional alias\r\n"
    path.write_bytes(data)
    Baseline.read(path).write(path, add=[SIN, SPLIT], remove=[])
    assert path.read_bytes() == data


def test_each_bad_line_is_named_and_the_file_is_kept(check, path):
    text = "# ok\n\nsin out\nsin out value\nsin outer value\nsin out wrong\nsin, out value\n"
    path.write_text(text)
    status, _, err = check(FAULTY, "--baseline", path, "--update-baseline")
    assert status == 2
    for expected in [
        "line 3: expected OP VARIANT KIND",
        "line 5: unknown variant 'outer'",
        "line 6: unknown kind 'wrong'",
        "line 7: 'sin,' is not an OpInfo name",
    ]:
        assert expected in err
    assert path.read_text() == text


def test_kit_loads_only_on_request_and_names_its_extra():
    process = run_code(
        """
        import sys
        from torch_storage_ext.__main__ import main

        assert not {"torch_storage_ext.testing", "expecttest", "pytest"} & set(sys.modules)
        sys.modules["expecttest"] = None
        sys.argv = ["torch_storage_ext", "check", "a:b"]
        assert main() == 2

        del sys.modules["expecttest"]
        import torch_storage_ext.testing
        assert not {"torch._dynamo", "pytest", "hypothesis"} & set(sys.modules)
        """
    )
    assert "needs expecttest" in process.stderr
    assert "pip install expecttest" in process.stderr
