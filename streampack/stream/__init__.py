"""From corpora to one ordered stream of blocks, and positions in it."""
