"""Benchmarks of learning from one series: measured plants, and simulated ones under feedback."""
