"""From the documents of a window to blocks. Packers see lengths alone; tokens are copied when a block is used."""
