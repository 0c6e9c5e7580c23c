"""A graph replays its kernels on new inputs, and detects when that would be wrong or unsafe."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigpt import MinigptError, kernels
from tests.arrays import LAYOUTS, Normal, make_arrays

pytestmark = pytest.mark.usefixtures("backend")


def run_layer(x, weight):
    return kernels.add(kernels.gelu(kernels.matmul(x, weight), True), x)


@pytest.mark.parametrize("layout", [np.asarray, *LAYOUTS])
@pytest.mark.parametrize("row_count", [1, 70])
def test_graph_replay_equals_eager_call_on_new_input(row_count, layout):
    x, new_x, weight = make_arrays([Normal(row_count, 67)] * 2 + [Normal(67, 67)], np.float32)
    weight = layout(weight)
    graph = kernels.Graph(lambda: run_layer(x, weight))
    assert graph.depends_only_on([x, weight])
    assert not graph.depends_only_on([x])
    assert_array_equal(graph.output, run_layer(x, weight))
    x[...] = new_x
    expected = run_layer(x, weight)  # first, since it could overwrite a block of the graph
    graph.replay()
    assert_array_equal(graph.output, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tanh(kernels.gelu(x, True)),
        lambda x: kernels.gelu(np.tanh(x), True),
        lambda x: kernels.gelu(np.add(x, x, out=kernels.empty_like(x))[1:], True),
        lambda x: kernels.gelu(x.T.reshape(-1), True),
        lambda x: kernels.add(tanh := np.tanh(x), x, tanh),
    ],
    ids=["output", "input", "pooled buffer", "copying reshape", "in place"],
)
def test_depends_only_on_detects_computation_outside_kernels(function):
    x = np.ones((70, 70), np.float32)
    assert not kernels.Graph(lambda: function(x)).depends_only_on([x])


def test_graph_reuses_the_memory_of_temporaries_but_not_of_other_arrays():
    x = np.ones((70, 70), np.float32)
    addresses = set()

    def add_repeatedly():
        total = x
        for _ in range(20):
            total = kernels.add(total[::-1], x)
            addresses.add(total.ctypes.data)
        return total

    graph = kernels.Graph(add_repeatedly)
    assert len(addresses) <= 3
    other_arrays = [kernels.copy(x) for _ in range(10)]
    x[...] = 2
    graph.replay()
    assert_array_equal(graph.output, np.full_like(x, 42))
    assert_array_equal(other_arrays, np.ones((10, 70, 70)))


def test_graph_replay_rejects_kernel_that_indexes_by_value():
    logits, targets = np.ones((2, 3), np.float32), np.array([0, 1])
    graph = kernels.Graph(lambda: kernels.cross_entropy_(logits, targets, 1.0))
    assert not graph.depends_only_on([logits, targets])
    with pytest.raises(MinigptError, match="cannot replay cross_entropy_"):
        graph.replay()


def test_graph_replay_reads_new_dropout_key():
    x, key = np.ones((8, 8), np.float32), np.array(1)
    graph = kernels.Graph(lambda: kernels.dropout(x, 0.5, key, 0))
    key[...] = 2
    graph.replay()
    assert_array_equal(graph.output, kernels.dropout(x, 0.5, 2, 0))


def test_graph_replay_rejects_past_length_beyond_cache():
    q, cache = np.ones((1, 1, 1, 4), np.float32), np.ones((1, 1, 8, 4), np.float32)
    layout = kernels.KVLayout([0], [0])
    graph = kernels.Graph(lambda: kernels.attention(q, cache, cache, 1.0, layout)[0])
    layout.set_past_lengths([7])
    graph.replay()
    layout.set_past_lengths([8])
    with pytest.raises(MinigptError, match="past_lengths exceed the cache"):
        graph.replay()


def test_graph_replay_rejects_other_thread_count(restore_thread_count):
    x = np.ones((70, 70), np.float32)
    kernels.set_num_threads(1)
    graph = kernels.Graph(lambda: kernels.matmul(x, x))
    kernels.set_num_threads(3)
    with pytest.raises(MinigptError, match="recorded with 1 threads"):
        graph.replay()
