"""The networks that algorithms train: compiled ones, and torch's."""
