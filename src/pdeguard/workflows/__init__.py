"""The public verbs: they turn names and paths into objects, and call the packages below."""
