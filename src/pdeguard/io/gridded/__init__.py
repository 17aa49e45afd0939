"""Files of gridded fields, opened as xarray datasets and copied in their own layout.

To add a layout, write a module in `layouts/` and list its suffix there. What the labels mean, such as the
size of a cell, is worked out in `labelled/grid/`.
"""
