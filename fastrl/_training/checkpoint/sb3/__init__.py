"""Opens the models that Stable-Baselines3 has saved, without running anything in them."""
