"""The source of the kernels that `cpu/kernel.py` runs. Importing any of them loads numba.

A kernel is a function of `(task, thread, ...)`, whose other arguments are annotated `int` or
`float`. Memory is passed by its address, and is not checked. What a task computes never depends
on the thread, so the result is the same for any number of them.
"""
