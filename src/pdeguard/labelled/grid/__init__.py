"""What the labels of a field say of its grid: which axes are space, and the size of each cell.

`domain` is the way in. `labels` reads the CF attributes, after `models` has added those that some models
omit. `weights` multiplies the sizes that the other modules find, and asks where the file cannot say.
"""
