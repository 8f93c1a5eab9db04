"""Random streams that depend on a name, never on what else was drawn."""

import hashlib
import json

import numpy as np


def digest(*keys: object) -> str:
    """A hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()


def seed_for(*keys: object) -> int:
    return int(digest(*keys)[:15], 16)


def stream(*keys: object) -> np.random.Generator:
    return np.random.default_rng(seed_for(*keys))
