"""Time and memory beside PEFT."""
