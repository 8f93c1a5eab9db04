"""Tree attention and its KV cache: one interface, and a backend for each device."""
