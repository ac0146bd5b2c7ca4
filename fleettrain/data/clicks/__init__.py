"""Readers of click logs, which hold one row per line.

Blocks of the files are mixed into windows of line references (`lines`), and each rank parses its
own share of those lines (`reader`) with a compiled kernel (`native`).
"""
