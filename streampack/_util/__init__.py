"""Small tools that know nothing of streams: arrays, checks of arguments, randomness and threads."""
