"""The largest things that streampack takes. Each limit lies above what users bring, and past it comes a refusal.

JSON may be nested 200 deep, where real rows have under 20 levels. A deeper row is refused once Python's stack is full.
"""

# Data. What is past these is broken or made to do harm, and would fill the memory or keep a job busy for hours.
ROW_BYTES = 256 << 20  # the default of `max_row_bytes`: the longest books and source files have tens of megabytes
BLANK_BYTES = 1 << 20  # of blank lines one after another: page breaks and scraped tables leave a few hundred
COLUMNS = 20_000  # a spreadsheet ends at 16,384
ROW_GROUP_ROWS = 1 << 28  # pyarrow writes at most 64 million
ROW_GROUP_BYTES = 32 << 30  # unpacked: published data sets have up to a few GB, and a resume reads through one
EXPANSION = 200  # text packs 3 to 10 times, and logs up to 100
FREE_BYTES = 512 << 20  # that may come out of any file on top of that, so that the longest row always fits
MEMBERS = 5_000_000  # of an archive: ImageNet has 1.3 million files, and a list of them takes 500 bytes for each
FILES = 5_000_000  # of a source: the largest web corpora have a few million
SOURCES = 10_000  # FineWeb-2 has about 2,000 languages
STATE_BYTES = 1 << 30  # of a state's records once unpacked, which is room for the names of the most files

# Arguments. Past these it is a typing error, which would otherwise fill the memory before anything is said.
BLOCK_TOKENS = 1 << 24  # the longest contexts have 10 million tokens
BATCH_TOKENS = 1 << 28  # the largest steps have about 100 million over all ranks, and this is 2 GB a tensor
LANES = 1 << 18  # and ranks: the largest jobs have about 200,000 accelerators
THREADS = 1 << 10  # and helper processes: no machine gives a rank more cores
OPEN_FILES = 1 << 16  # as many as a process may usually have
WEIGHT = 1e30  # a count of tokens can be a weight, and sums stay finite; the least share is 1 / this
SEED = 1 << 128  # NumPy's own seeds have so many bits
ITEMS = 1_000_000  # in a list of steps or patterns


def most_parts(row_bytes: int) -> int:
    """Of a row that may have so many bytes: its lines, fields or JSON values. Python takes some 64 bytes for each."""
    return max(row_bytes // 64, 1 << 20)
