"""Speed and memory beside a peer, and accuracy on public MIL benchmarks."""
