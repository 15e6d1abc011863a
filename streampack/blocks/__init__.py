"""From ids to model inputs: windows, packing and objectives."""
