"""`regraft adapter`: each tool reads adapters by name, and writes something new."""
