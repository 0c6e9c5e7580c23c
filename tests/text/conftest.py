import pytest


@pytest.fixture
def write_file(tmp_path):
    """Writes a str, as UTF-8, or bytes to a file under `tmp_path`, and returns its path."""

    def write(content, name="text.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
