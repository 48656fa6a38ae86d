"""Declares what users may ask for, as a flag, a keyword or a key in a file.

All the modules but `documents` must stay light enough for `--help` to import.
"""
