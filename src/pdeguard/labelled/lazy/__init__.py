"""The update of a field that is never held whole.

`update` corrects one block, and knows nothing of where blocks come from. `graph` hands its work to Dask, and
`stream` does it at once, block after block, for a field that is read from a file and written to one.
"""
