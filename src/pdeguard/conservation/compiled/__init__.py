"""Loops compiled by Numba, for the CPU.

Numba is slow to import, so each module of loops is imported where it is first needed.
"""
