"""Behaviour of a whole process: environment variables, imports, exit, memory and signals."""

import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt.autograd import grad_enabled
from minigpt.kernels.graph import recording_graph
from tests.kernels.programs import SCALE_PROGRAM

ROOT = Path(__file__).parents[2]

RESIDENT_MEMORY_PROGRAM = """
import mmap, numpy as np
from minigpt import GPT, GPTConfig

def run_steps(batch_size, step_count):
    ids = np.zeros((batch_size, 64), int)
    for _ in range(step_count):
        model.loss(ids, ids).backward()
    print(int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE >> 20)

model = GPT(GPTConfig(vocab_size=39))
run_steps(1, 1)
run_steps(128, 1)
run_steps(1, 40)
run_steps(100, 1)  # glibc now serves these sizes from its heap
run_steps(2, 60)
"""


@pytest.mark.slow
@pytest.mark.parametrize("imports_torch_first", [True, False])
def test_kernels_run_in_same_process_as_torch(run_python, imports_torch_first):
    torch = "import torch\nassert (torch.ones(300, 300) @ torch.ones(300, 300) == 300).all()\n"
    program = ("" if imports_torch_first else SCALE_PROGRAM) + torch + SCALE_PROGRAM
    run_python(program, MINIGPT_NUM_THREADS="2", OMP_NUM_THREADS="2")


def test_kernel_runs_during_interpreter_exit(run_python):
    exit_program = SCALE_PROGRAM + "print(1)"
    program = f"import atexit\natexit.register(exec, {exit_program!r}, {{}})\n{SCALE_PROGRAM}"
    assert run_python(program, MINIGPT_NUM_THREADS="2").stdout == "1\n"


def test_bounds_check_detects_out_of_bounds_read(run_python):
    program = (
        SCALE_PROGRAM
        + "from minigpt.kernels.numba_backend.elementwise import _axpby_kernel\n"
        + "_axpby_kernel._launch(x[:9], 1.0, None, 0.0, x, 10)"
    )
    process = run_python(program, expected_code=1, NUMBA_BOUNDSCHECK="1")
    assert "IndexError: a kernel accessed memory out of bounds" in process.stderr


def test_numpy_backend_does_not_import_numba(run_python):
    program = SCALE_PROGRAM + "import sys; assert 'numba' not in sys.modules"
    run_python(program, MINIGPT_BACKEND="numpy", NUMBA_DISABLE_JIT="1")


def test_backend_is_numpy_where_numba_is_not_installed(run_python):
    program = "import sys; sys.modules['numba'] = sys.modules['llvmlite'] = None\n" + SCALE_PROGRAM
    run_python(
        program + "assert kernels.resolve_precision('auto') == 'float32'", MINIGPT_BACKEND=""
    )
    process = run_python(program, expected_code=1)
    assert "MINIGPT_BACKEND is 'numba', but Numba is not installed" in process.stderr


def test_disabled_jit_gives_one_line_that_names_numpy_backend(cli):
    env = {"NUMBA_DISABLE_JIT": "1", "MINIGPT_BACKEND": "numba"}
    process = cli("generate", ROOT / "data/mutanabbi", env=env)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert "MINIGPT_BACKEND=numpy" in line


@pytest.mark.parametrize(
    ("name", "value"), [("MINIGPT_BACKEND", "cuda"), ("MINIGPT_NUM_THREADS", "two")]
)
def test_invalid_environment_variable_is_rejected_by_name(run_python, name, value):
    process = run_python(SCALE_PROGRAM, expected_code=1, **{name: value})
    assert f"MinigptError: {name} must be" in process.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/statm")
def test_resident_memory_shrinks_after_one_large_batch(run_python):
    run_python(RESIDENT_MEMORY_PROGRAM)  # fills the disk cache, since compiling takes memory too
    initial_mb, *later_mb = map(int, run_python(RESIDENT_MEMORY_PROGRAM).stdout.split())
    growth_mb = [size - initial_mb for size in later_mb]
    assert min(growth_mb[0::2]) > 100
    assert max(growth_mb[1::2]) < 30


@pytest.mark.slow
@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_tests_are_deselected_without_instructions(run_python, has_instructions):
    arguments = ["--collect-only", "-q", "-p", "no:cacheprovider", str(Path(__file__).parent)]
    features = "+sse2,+avx,+f16c,+avx512f,+avx512bf16" if has_instructions else "+sse2"
    program = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    output = run_python(program, NUMBA_CPU_FEATURES=features).stdout
    assert ("test_bfloat16_kernel_rounds" in output) == has_instructions
    assert ("bfloat16 kernel tests deselected" in output) != has_instructions


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_generate_raises_every_keyboard_interrupt(monkeypatch):
    lm = minigpt.load(ROOT / "data/mutanabbi")
    prompts, lost_exceptions = ["على قدر " * 6, "الخيل"], []
    expected = lm.generate(prompts, max_new_tokens=30, seed=0)
    monkeypatch.setattr(sys, "unraisablehook", lost_exceptions.append)

    def generate_until_timer_fires(delay_seconds):
        signal.setitimer(signal.ITIMER_REAL, delay_seconds)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            lm.generate(prompts, max_new_tokens=30)
        time.sleep(1)  # the signal may still be in transit

    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay_seconds in np.linspace(0.001, 0.02, 300):
            with pytest.raises(KeyboardInterrupt):
                generate_until_timer_fires(delay_seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert not lost_exceptions
    assert grad_enabled.get()
    assert recording_graph.get() is None
    assert lm.generate(prompts, max_new_tokens=30, seed=0) == expected
