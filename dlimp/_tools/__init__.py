"""Inspects, verifies and previews any source."""
