"""From bytes to rows, with one reader for each file format."""
