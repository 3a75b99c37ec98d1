"""A self-contained example: small MNIST nets and 1,000 test digits."""
