"""How the members of a group or of a population share a machine's cores."""

from fastrl._training.internals import AgentInternals


def workers_and_threads(agent: AgentInternals, cores: int, most_workers: int) -> tuple[int, int]:
    """Returns how many agents like this one train side by side, and the threads of each.

    The native network gives the same bits for any number of threads, and gains more from further
    processes than from further threads. torch's layers round differently for each number, so there
    a member keeps the threads that it would have alone, as it does on a GPU.
    """
    backend, settings = agent.backend, agent.settings
    threads = settings.threads or min(backend.threads, cores)
    if settings.threads is None and backend.gpu is None and backend.net == "native":
        threads = max(1, min(threads, cores // most_workers))
    return max(1, min(most_workers, cores // max(threads, settings.env_workers))), threads
