"""Other tools' formats: KernelBench, and the Hugging Face kernel hub."""
