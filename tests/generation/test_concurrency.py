"""Generation from concurrent threads and forked processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import pytest

from minigpt import kernels
from tests.generation.models import make_random_lm

pytestmark = pytest.mark.usefixtures("low_draft_cost")


@pytest.fixture(autouse=True)
def two_kernel_threads():
    original_count = kernels.get_num_threads()
    kernels.set_num_threads(2)
    yield
    kernels.set_num_threads(original_count)


@cache
def get_shared_lm():
    return make_random_lm(
        48, dtype="float32", n_embd=256
    )  # wide enough for the kernels to use threads


def generate_text(seed):
    draft = "int8" if seed % 2 else None
    return get_shared_lm().generate(
        "abc de", max_new_tokens=50, temperature=4, seed=seed, draft=draft
    )


def generate_unseeded_text():
    return get_shared_lm().generate("a", max_new_tokens=40, temperature=100)


def test_generate_is_thread_safe():
    expected, barrier = [generate_text(seed) for seed in range(4)], Barrier(2, timeout=60)

    def generate_after_barrier(seed):
        barrier.wait()
        return generate_text(seed)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate_after_barrier, range(4))) == expected


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_generate_after_fork_keeps_seeded_text_and_reseeds_unseeded_text():
    expected = [generate_text(0), generate_text(1)]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(generate_text, [0, 1]).get(timeout=120) == expected
        assert pool.apply_async(generate_unseeded_text).get(timeout=120) != generate_unseeded_text()
