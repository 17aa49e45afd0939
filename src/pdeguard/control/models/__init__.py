"""Models of a plant: one protocol, the kinds that follow it, and the choice among them."""
