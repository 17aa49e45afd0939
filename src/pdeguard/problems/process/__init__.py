"""Simulated process plants, logged as real ones are: one noisy series, often under feedback."""
