"""KernelBench problems through our judge, loop and agents."""
