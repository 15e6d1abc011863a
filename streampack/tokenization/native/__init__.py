"""The built-in engine: a tokenizer in C, which is set up from the description in a `tokenizer.json`.

It knows nothing of Unicode by itself. The user's own tokenizer is asked about each new character, so both agree.
"""
