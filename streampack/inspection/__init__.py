"""Looking at a corpus without training on it."""
