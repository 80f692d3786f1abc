"""What the tests share: starting jobs, and making tensors."""
