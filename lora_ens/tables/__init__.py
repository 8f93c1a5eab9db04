"""Users' table files: one reader and one writer, for the language half and for boosting."""
