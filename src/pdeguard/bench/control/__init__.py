"""The control problems: the three tables of Hu et al. (2025), and the other plants."""
