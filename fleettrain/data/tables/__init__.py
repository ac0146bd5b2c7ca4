"""Tables of named columns: CSV, TSV, JSON Lines, Parquet and DataFrames, read through pyarrow."""
