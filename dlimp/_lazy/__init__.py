"""Images left in their shards: references, the index that holds them, and fetching."""
