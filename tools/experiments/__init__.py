"""Ablation studies: train a GPT with one change at a time, and compare the losses."""
