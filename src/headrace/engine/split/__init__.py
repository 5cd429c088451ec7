"""A layer split. The second card is the front, with the first layers; the primary has the rest and the head."""
