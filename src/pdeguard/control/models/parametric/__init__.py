"""Linear, polynomial and small nonlinear state-space models with an observer, in compiled loops."""
