"""Files: what they hold, and how they are read and written.

`runs`, `plans`, `contexts` and `solutions` each read one kind of file that the commands take, and `store`
holds a model. They stand on `arrays` for files of arrays, `tables` for CSV and Parquet, and `atomic` for safe
writes. `gridded` serves `pdeguard conserve`, which corrects a field in a copy of its own file.
"""
