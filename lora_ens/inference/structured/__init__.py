"""Answers that are JSON objects: decoding under a schema, voting and confidence field by field."""
