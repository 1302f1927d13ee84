"""Frame tables: their file, and the sequences of frames that are read from them."""
