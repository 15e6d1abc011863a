"""Running a stream in a process: reading ahead, making batches, and living in DataLoader workers."""
