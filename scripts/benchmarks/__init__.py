"""The benchmarks that `scripts/bench` runs. Each measurement is a process of its own."""
