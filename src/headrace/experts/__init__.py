"""Where experts lie: the host store, the card's cache, the ring, and lanes."""
