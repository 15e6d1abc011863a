"""The stream as a pure function: from the corpora and the settings to each lane's windows of blocks."""
