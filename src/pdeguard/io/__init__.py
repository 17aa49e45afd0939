"""File layouts, and the store that holds a model."""
