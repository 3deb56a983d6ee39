"""Every setting, its range and its default. Nothing here imports torch or Gymnasium."""
