"""One training loop, with its budget, optimiser and device."""
