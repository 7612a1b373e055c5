"""A differential fuzzer: random graphs and requests, against two oracles."""
