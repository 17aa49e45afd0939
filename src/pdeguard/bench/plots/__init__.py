"""Pictures that only the built-in problems and their benchmarks need."""
