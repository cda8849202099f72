"""A small language model trained on packed documents: `python -m examples.train --help`."""
