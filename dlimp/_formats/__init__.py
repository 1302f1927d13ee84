"""One module or package for each format, with its reading beside its writing."""
