"""Loops compiled by Numba, for the CPU. `runs` calls them on tensors.

Numba is slow to import, so each module of loops is imported where it is first needed. Its cache watches
a loop's own file only: after changing a function that another file calls, delete `__pycache__`.
"""
