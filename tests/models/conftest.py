import pytest

from minigpt import kernels


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay so far. A training pass has two."""
    graphs, replay = [], kernels.Graph.replay
    monkeypatch.setattr(
        kernels.Graph, "replay", lambda graph: graphs.append(graph) or replay(graph)
    )
    return graphs
