"""Zarr replay buffers, of version 2 or 3."""
