"""Inference: sampling, the decode loop, speculative decoding, streaming, chat and scoring."""

from minigpt.generation.chat import Conversation
from minigpt.generation.config import GenerationConfig
from minigpt.generation.generator import TextGenerator
from minigpt.generation.scoring import score_sequence
from minigpt.generation.streaming import Stream

__all__ = ["Conversation", "GenerationConfig", "Stream", "TextGenerator", "score_sequence"]
