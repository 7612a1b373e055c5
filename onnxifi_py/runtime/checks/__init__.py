"""Compare a backend with the fallback, and find the nodes at fault. Session and `verify` share it."""
