"""From what the user names to rows of text: discovery, storage, and one reader a format."""
