"""What the labels of a field say of its grid: which axes are space, and the size of each cell.

`domain` is the way in. `coordinates` reads the CF attributes, after `model_conventions` has added those that
some models omit. `weights` multiplies what the modules in `sizes` find, and asks where the file cannot say.
"""
