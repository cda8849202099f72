"""The keys and values of the tokens so far, for decoding."""
