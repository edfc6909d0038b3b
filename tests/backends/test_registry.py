"""Finding back ends by name."""

import re

import pytest

import lamella
from lamella.backends import registry
from lamella.cli import main
from tests.support.serving import assert_dense, dense, run_script

MODEL, WEIGHTS = dense()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package with entry points, as pip leaves one."""
    folder = tmp_path / "abacus-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: abacus\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[lamella.backends]\ntiny = tests.support.tiny_backend:Tiny\n"
        "lost = no_such_module:Lost\nodd = builtins:dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_another_packages_back_end_runs_a_part_of_a_model(installed):
    engine = lamella.compile(MODEL, backends=["tiny", "cpu"])
    assert_dense(engine, WEIGHTS)
    assert engine.steps[0].backend == "cpu"
    assert engine.steps[-1] == ("tiny", "precompiled", ("Relu1",))


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        (["gpu"], "no back end 'gpu'; choose from cpu, reference, opencl, .*tiny"),
        ([], "the list of back ends is empty"),
        (["lost", "cpu"], "the lost back end cannot start: No module named 'no_such_module'"),
        (["odd"], "gives a dict"),
        ([lamella.backends.Backend], "is a class; pass an object"),
    ],
)
def test_a_back_end_that_cannot_start_is_an_error(installed, backends, message):
    with pytest.raises(lamella.BackendError, match=message):
        lamella.compile(MODEL, backends=backends)


def test_the_devices_command_lists_what_works_and_what_is_missing(installed, monkeypatch, capsys):
    monkeypatch.setattr(registry, "names", lambda: ["cpu", "tiny", "lost"])
    with pytest.raises(SystemExit, match="0"):
        main(["devices"])
    pattern = r"cpu +yes +.* cores?\ntiny +yes +an abacus\nlost +no +No module named"
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.slow
def test_without_extras_lamella_works_and_says_which_one_is_needed():
    script = """
        for library in "pyopencl", "cuda", "cupy", "triton", "halide", "openvino":
            sys.modules[library] = None
        model, weights = dense()
        assert_dense(lamella.compile(model), weights)
        for name in "opencl", "cuda", "halide", "openvino":
            try:
                lamella.compile(model, backends=[name, "cpu"])
            except lamella.BackendError as error:
                print(error)
    """
    extras = re.findall(r"pip install .lamella\[(\w+)\]", run_script(script))
    assert extras == ["opencl", "cuda", "halide", "openvino"]
