"""Writes episodes into a sink, in processes or on Beam, and converts a source into one."""
