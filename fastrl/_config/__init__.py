"""Settings, presets and config files. Nothing here imports torch."""
