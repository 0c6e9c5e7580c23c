"""Mutation testing: inject one bug at a time, and check that some test fails."""
