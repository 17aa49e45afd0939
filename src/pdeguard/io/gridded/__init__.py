"""Fields on grids: the layouts of their files, what their axes mean, and the sizes of their cells."""
