"""The field problems: the table of Hansen et al. (2023), and our targets."""
