"""Building blocks that know nothing of files or pixels."""
