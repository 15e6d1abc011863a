"""The order of the text: which lane reads which segment, and when."""
