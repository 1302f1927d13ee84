"""Recordings in other layouts, through the writers, to datasets."""
