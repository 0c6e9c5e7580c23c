"""The state of the kernel source files when the package was imported.

If a file changes later, the loaded code no longer matches it, and must bypass the disk cache.
"""

import os
from pathlib import Path


def stat_sources() -> dict[str, tuple[int, int]]:
    """Return the modification time and size of each Python file of this package, by path."""
    stats = {}
    directories = [str(Path(__file__).parent)]
    while directories:
        for entry in os.scandir(directories.pop()):
            if entry.name.endswith(".py") and entry.is_file():
                stats[entry.path] = entry.stat().st_mtime_ns, entry.stat().st_size
            elif entry.name != "__pycache__" and entry.is_dir():
                directories.append(entry.path)
    return dict(sorted(stats.items()))


SOURCES_AT_IMPORT = stat_sources()
