"""Ids that Gymnasium has retired, and their successors."""

SUCCESSORS = {
    "LunarLander-v2": "LunarLander-v3",
    "LunarLanderContinuous-v2": "LunarLanderContinuous-v3",
    "Pendulum-v0": "Pendulum-v1",
}


def names_for(env_id: str) -> list[str]:
    """The id, without any `module:`, and those that stand for the same environment."""
    plain = env_id.rpartition(":")[2]
    related = (name for pair in SUCCESSORS.items() if plain in pair for name in pair)
    return list(dict.fromkeys([plain, env_id, *related]))
