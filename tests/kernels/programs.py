"""Source code for child processes."""

SCALE_PROGRAM = """
import logging, numpy as np
from minigpt import kernels
logging.basicConfig(level=logging.INFO)
x = np.ones(100_000, np.float32)
kernels.scale_(x, 3)
assert (x == 3).all()
"""
