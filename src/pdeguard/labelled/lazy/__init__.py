"""The update of a field that is never held whole: a DataArray on Dask, or a file, which becomes one.

`chunks` cuts a field and its arrays into blocks, `block` is the update of one, and `dask_graph` makes the
corrected field of them. `tally` measures a file.
"""
