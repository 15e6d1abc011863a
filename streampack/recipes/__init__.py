"""Describing a mixture: recipe files, and weights from the sources' sizes."""
