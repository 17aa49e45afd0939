"""Tables, read as people and spreadsheets save them, and the logs and cases that they hold.

`files` turns a file into a `table.Table`, and is where a new format goes. `logs` and `cases` turn that into
arrays. All but `encoding` import optional packages that are slow to load, so import them where first needed.
"""
