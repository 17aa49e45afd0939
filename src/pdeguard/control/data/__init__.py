"""Logged runs, series and cases, as tensors in physical units."""
