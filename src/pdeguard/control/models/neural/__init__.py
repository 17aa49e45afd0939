"""Ensembles of networks, for logs that are plentiful and a plant that is far from linear."""
