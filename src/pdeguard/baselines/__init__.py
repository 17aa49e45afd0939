"""The methods that we compare with: those for control here, and those for fields in `fields`."""
