"""Run every comparison, each side in turn in a fresh process."""

from benchmarks import (
    bert,
    checkpoint_stall,
    ctr,
    export,
    harness,
    jpeg_loading,
    lookups,
    mlp,
    parsing,
    recompute_memory,
    resnet,
    servers,
    strategies,
    table_memory,
    tabular,
)

TRAINING = [mlp, resnet, bert, ctr, servers, strategies, lookups]
PARTS = [jpeg_loading, parsing, tabular, checkpoint_stall, recompute_memory, table_memory, export]

harness.main(*(module.comparisons for module in TRAINING + PARTS))
