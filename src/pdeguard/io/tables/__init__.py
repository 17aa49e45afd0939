"""CSV and Parquet tables, read as people and spreadsheets save them, and the runs and cases that they hold.

These modules import pandas and pyarrow, which are slow to load and optional. Import them where first needed.
"""
