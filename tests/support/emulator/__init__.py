"""Runs the PTX of the portable kernels on a CPU, thread by thread, in NumPy.

It raises on an access out of bounds or misaligned, on a race between warps in shared memory, and on
a barrier that not all reach. It knows nothing of time, of ptxas or of races between blocks, and of
the approximate instructions only tanh is inexact.
"""
