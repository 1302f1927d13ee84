"""Statistics of numeric keys, and normalisation by them."""
