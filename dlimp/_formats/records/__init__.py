"""Shards of records, which RLDS and dlimp's own TFRecords have in common."""
