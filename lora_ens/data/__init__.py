"""Files in and out, examples, and what counts as the same answer."""
