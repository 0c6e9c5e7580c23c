"""Optimizers with PyTorch's interface, and gradient clipping."""

from minigpt.optim.adam import Adam, AdamW
from minigpt.optim.clipping import clip_grad_norm, clip_grad_norm_
from minigpt.optim.muon import Muon, WhitenedMuon
from minigpt.optim.optimizer import Optimizer, ParamGroup
from minigpt.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "ParamGroup",
    "WhitenedMuon",
    "clip_grad_norm",
    "clip_grad_norm_",
]
