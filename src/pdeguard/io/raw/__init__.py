"""Arrays as h5py, netCDF4 and NumPy give them: listed, checked for damage, and read on demand."""
