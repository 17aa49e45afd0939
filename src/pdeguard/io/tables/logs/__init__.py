"""Logs from a table: one series, or an experiment for each label in its `run` column.

`readings` puts the rows in order by their `clock`. `resampling` brings them to the even instants of a
`timeline`, with NaN for what is missing, and `finite_runs` cuts from those the runs that lack nothing.
"""
