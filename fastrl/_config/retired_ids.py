"""Ids that Gymnasium has retired, and their successors."""

SUCCESSORS = {
    "LunarLander-v2": "LunarLander-v3",
    "LunarLanderContinuous-v2": "LunarLanderContinuous-v3",
    "Pendulum-v0": "Pendulum-v1",
}


def equivalent_ids(env_id: str) -> list[str]:
    """The ids that may name this environment, in order of preference.

    They are the id without any `module:`, the id as given, and its retired version or successor.
    """
    plain = env_id.rpartition(":")[2]
    related = (name for pair in SUCCESSORS.items() if plain in pair for name in pair)
    return list(dict.fromkeys([plain, env_id, *related]))
