"""Starting points for the search: diffusion, and joins of logged controls."""
