"""The papers' tables, and the timings."""
