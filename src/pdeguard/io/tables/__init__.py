"""Tables, read as people and spreadsheets save them, and the logs and cases that they hold.

`formats` turns a file into a `DataTable`, and is where a new format goes. `logs` and `cases` turn that
into arrays. These modules import slow, optional packages, so import them where first needed.
"""
