"""The update of a field that is never held whole.

`block` is the update, and knows nothing of where blocks come from. `dask_graph` leaves their order to Dask.
`file_stream` takes them one after another, so that a file needs no Dask, and `tally` measures such a stream.
"""
