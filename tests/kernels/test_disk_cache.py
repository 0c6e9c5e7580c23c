"""The disk cache never serves corrupt, stale or another kernel's code."""

import importlib.metadata
import re
import sys
import tomllib
import weakref
from pathlib import Path

import pytest

from minigpt.kernels import numba_backend
from minigpt.kernels.numba_backend.gemm import float32, int16
from minigpt.kernels.numba_backend.runtime import disk_cache, jit, numba_internals
from tests.kernels.programs import SCALE_PROGRAM

ROOT = Path(__file__).parents[2]

FACTORY_MODULE = """
from minigpt.kernels.numba_backend.gemm import float32, int16
from minigpt.kernels.numba_backend.runtime import Int64Ptr, ParallelKernel, jitable

def make_constant_kernel(value):
    def kernel(thread_id: int, out: Int64Ptr) -> None:
        out[0] = value
    return ParallelKernel(kernel)

def make_negating_kernel(value):
    def kernel(thread_id: int, out: Int64Ptr) -> None:
        out[0] = -value
    return ParallelKernel(kernel)

def make_calling_kernel(value):
    @jitable
    def get_value():
        return value
    def kernel(thread_id: int, out: Int64Ptr) -> None:
        out[0] = get_value()
    return ParallelKernel(kernel)
"""

FACTORY_PROGRAM = """
import numpy as np
from minigpt.kernels.factories import *
out = np.zeros(1, np.int64)
for make_kernel in make_constant_kernel, make_negating_kernel, make_calling_kernel:
    for value in 1, 2:
        make_kernel(value)._launch(out)
        print(out[0])
"""

CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "partly zeroed": lambda data: data[:1024] + bytes(4096) + data[5120:],
    "last byte changed": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.fixture
def is_compiled(run_python):
    """Run a program in a new process, and return whether it compiled a kernel."""
    return lambda program=SCALE_PROGRAM: (
        "compiling kernels" in run_python(program, MINIGPT_NUM_THREADS="1").stderr
    )


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_cache_file_rejects_corrupt_contents(tmp_path, corrupt):
    entry, payload = disk_cache.CacheFile("a.kernel"), b"machine code" * 1000
    entry.write(tmp_path, payload)
    assert entry.read(tmp_path) == payload
    [path] = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert entry.read(tmp_path) is None


def test_cache_file_rejects_contents_of_another_kernel(tmp_path):
    disk_cache.CacheFile("a.kernel").write(tmp_path, b"machine code")
    (tmp_path / "a.kernel").rename(tmp_path / "b.kernel")
    assert disk_cache.CacheFile("b.kernel").read(tmp_path) is None


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["empty", "truncated", "partly zeroed"])
def test_corrupt_cache_file_is_recompiled_and_replaced(package_copy, is_compiled, corruption):
    assert is_compiled()
    [path] = package_copy.rglob("*.kernel")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert is_compiled()
    assert not is_compiled()


@pytest.mark.slow
def test_cache_is_invalidated_by_edit_to_any_kernel_source(package_copy, is_compiled):
    assert is_compiled()
    assert not is_compiled()
    with (package_copy / "kernels/formulas.py").open("a") as file:
        file.write("# edited\n")
    assert is_compiled()


@pytest.mark.slow
def test_cache_does_not_store_old_code_under_hash_of_edited_source(package_copy, run_python):
    program = """
import numpy as np, pathlib
from minigpt import kernels
from minigpt.kernels import formulas
path = pathlib.Path(formulas.__file__)
path.write_text(path.read_text().replace("return x * normal_cdf(x)", "return x * 2"))
print(kernels.gelu(np.full(1, 10, np.float32), False)[0])
"""
    assert [run_python(program).stdout for _ in range(2)] == ["10.0\n", "20.0\n"]


@pytest.mark.slow
def test_kernels_from_factories_have_separate_cache_entries(package_copy, run_python):
    (package_copy / "kernels/factories.py").write_text(FACTORY_MODULE)
    for _ in range(2):  # compiled, then loaded
        output = run_python(FACTORY_PROGRAM, MINIGPT_NUM_THREADS="1").stdout
        assert output.split() == ["1", "2", "-1", "-2", "1", "2"]
        assert len(list(package_copy.rglob("*.kernel"))) == 6


def test_kernel_descriptions_contain_no_address():
    """An address differs in each process, so the kernel would be compiled at every start."""
    modules = [m for name, m in sys.modules.items() if name.startswith(numba_backend.__name__)]
    values = [value for module in modules for value in vars(module).values()]
    values += [float32.gemm.kernel, int16.gemm.kernel]
    functions = [value.function for value in values if isinstance(value, jit.JitFunction)]
    assert any(function.__closure__ for function in functions)
    for function in functions:
        assert " at 0x" not in repr(disk_cache._describe_value(function))


def test_kernels_run_without_writable_cache_directory(run_python, package_copy, tmp_path):
    for package in package_copy.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()  # unlike permissions, a file also stops root
    (home := tmp_path / "home").touch()
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "MINIGPT_NUM_THREADS": "2"}
    assert "compiling kernels" in run_python(SCALE_PROGRAM, **env).stderr
    assert not list(tmp_path.rglob("*.kernel"))


def test_compilation_reraises_interrupt_from_finalizer(monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    def kernel(thread_id: int) -> None:
        pass

    def compile_with_finalizer(*_, **__):
        weakref.finalize(set(), raise_interrupt)

    monkeypatch.setattr(numba_internals, "compile_function", compile_with_finalizer)
    original_hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        _ = jit.JitFunction(kernel)._entry_point
    assert sys.unraisablehook is original_hook


@pytest.mark.parametrize("package", ["numba", "llvmlite"])
def test_requirement_has_upper_bound_at_tested_minor_version(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    [requirement] = (line for line in project["dependencies"] if line.startswith(package))
    major, minor = importlib.metadata.version(package).split(".")[:2]
    assert requirement.partition(";")[0].endswith(f",<{major}.{int(minor) + 1}")


def test_numba_private_api_is_imported_by_one_module():
    pattern = re.compile(r"^(lazy )?(from|import) numba\.(core|np|cpython|_)", re.M)
    paths = (ROOT / "minigpt").rglob("*.py")
    importers = [path.name for path in paths if pattern.search(path.read_text("utf-8"))]
    assert importers == ["numba_internals.py"]
