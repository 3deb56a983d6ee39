"""The torch modules that define a network's layers and name its weights."""
