"""Files: what they hold, and how they are read and written.

`runs`, `plans`, `contexts` and `solutions` each read one kind of file that the commands take, `toml` reads a
task, and `store` holds a model. They stand on `arrays` for files of arrays, `tables` for tables,
`cf_decoding` and `sentinels` for values that are not data, `raw` for what the formats' libraries give, and
`atomic` for safe writes. `gridded` serves `pdeguard conserve`, which corrects a field in a copy of its file.
"""
