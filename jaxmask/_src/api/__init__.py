"""The public functions: each checks a call, picks its backend and runs it."""
