"""PPO and A2C for many agents at once, which share a GPU's launches along a population axis."""
