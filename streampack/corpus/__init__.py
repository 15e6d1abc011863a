"""From what the user names to a corpus: finding its files, and cutting it into segments."""
