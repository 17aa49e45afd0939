"""Models that predict a field from scattered points."""
