"""Images that are decoded and resized once, and kept in a cache."""
