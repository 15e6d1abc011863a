"""The largest things that streampack takes. Each limit lies above what users bring, and past it comes a refusal."""

# Arguments. Past these it is a typing error, which would otherwise fill the memory before anything is said.
BLOCK_TOKENS = 1 << 24  # the longest contexts have 10 million tokens
BATCH_TOKENS = 1 << 28  # the largest steps have about 100 million over all ranks, and this is 2 GB a tensor
LANES = 1 << 18  # and ranks: the largest jobs have about 200,000 accelerators
THREADS = 1 << 10  # and helper processes: no machine gives a rank more cores
OPEN_FILES = 1 << 16  # as many as a process may usually have
WINDOW_BYTES = 1 << 40  # all of a large machine's memory
WEIGHT = 1e30  # a count of tokens can be a weight, and sums stay finite; the least share is 1 / this
SEED = 1 << 128  # NumPy's own seeds have so many bits
ITEMS = 1_000_000  # in a list of steps or patterns
