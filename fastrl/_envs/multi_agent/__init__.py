"""PettingZoo's environments, with a shared policy or with self-play."""
