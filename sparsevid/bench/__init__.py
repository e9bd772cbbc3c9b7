"""The benchmarks behind `sparsevid bench`. Each returns rows for a table."""
