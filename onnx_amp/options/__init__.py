"""What users may ask for, as a flag, a keyword or a key in a file. All but `documents` is light enough for `--help`."""
