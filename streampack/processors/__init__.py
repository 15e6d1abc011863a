"""From a source's texts to tokens. To add a way of doing that, subclass `Processor` in a new file."""
