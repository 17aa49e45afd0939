"""Models of a plant: one protocol, the kinds that follow it, and the choice among them.

`dynamics.py` holds the protocol and says how to add a kind. `select.py` chooses.
"""
