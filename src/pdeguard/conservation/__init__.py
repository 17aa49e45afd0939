"""Distributions, laws and the update: mathematics on tensors, with no files or labels."""
