"""Indexes tars, zipped Zarr and Parquet that other programs wrote, and reads their samples in place.

`discovery` lists the files, `layouts` recognises what they hold, `scanning` locates their members, and `builder` writes
the index. `samples` reads it: byte ranges come from `files`, `members` decodes them, and `radiometry` calibrates them.
No module imports a raster library.
"""
