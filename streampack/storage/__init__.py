"""Bytes: local and remote files, retries, and decompression."""
