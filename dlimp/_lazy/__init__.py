"""Images left in their shards: references, the index that holds them, and fetching."""

import re

# Here, since the writers look for references without importing TensorFlow.
PREFIX = b"@dlimp1:"
REFERENCE = re.compile(PREFIX + rb"([0-9a-f]{16})([0-9a-f]{12})([0-9a-f]{8})([0-9a-f]{8})")
