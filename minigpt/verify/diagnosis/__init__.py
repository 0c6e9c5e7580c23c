"""Finds the faulty modules of a port, and names the mistake in each.

graph.py        the model in float64, and which module feeds which
port_trace.py   the port's tensors, matched to those modules
recompute.py    one module's output from the port's own inputs, with or without mistakes
checks.py       whether a difference is more than rounding error
mistakes.py     the table of known mistakes
search.py       the combination of mistakes that reproduces a faulty tensor
diagnose.py     all of these, for each tensor in turn
"""
