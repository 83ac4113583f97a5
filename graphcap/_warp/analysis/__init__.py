"""What a kernel reads and writes, proved from its code."""
