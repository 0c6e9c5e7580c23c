"""Benchmarks of minigpt against its peers, in one run: `python -m tools.bench --help`."""
