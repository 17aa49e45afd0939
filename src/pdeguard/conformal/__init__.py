"""Quantiles, bands and failure bounds."""
