"""What tests read of an agent beyond its public names. No other test file knows where that is."""

from fastrl._training.agent import internals_of


def settings_of(agent):
    return internals_of(agent).settings


def backend_of(agent):
    return internals_of(agent).backend


def policy_of(agent):
    return internals_of(agent).policy


def env_factory_of(agent):
    return internals_of(agent).require_env_factory()


def trainer_of(agent):
    return internals_of(agent).trainer


def algorithm_of(agent):
    return trainer_of(agent).algorithm


def counters_of(agent):
    return trainer_of(agent).counters


def snapshot_of(agent):
    """What its checkpoint would hold, without a replay buffer."""
    return internals_of(agent).snapshot()


def shared_tensors_of(agent):
    """The live weights, normalisers and optimiser states."""
    return trainer_of(agent).state.state_dict().shared


def collector_of(agent):
    return trainer_of(agent).open(env_factory_of(agent))


def collector_envs_of(agent):
    return collector_of(agent)._envs


def collects_in_one_call(agent):
    return collector_of(agent)._native_loop is not None


def worker_processes_of(agent):
    return [worker.process for worker in trainer_of(agent)._envs._workers]


def collect(agent):
    """The next rollout, without an update."""
    return collector_of(agent).collect()


def collect_and_postprocess(agent):
    return trainer_of(agent)._postprocess(collect(agent))


def collect_episodes(agent, count):
    return trainer_of(agent)._collect(env_factory_of(agent), count, None)


def advantage_buffer_of(agent):
    """The buffer of the latest rollout whose advantages were computed."""
    return algorithm_of(agent)._gae._workspace.buffer


def replay_sampler_of(agent):
    return trainer_of(agent).state.replay.sampler


def minibatch_of(agent):
    """An off-policy agent's latest minibatch."""
    return algorithm_of(agent)._batch


def opponent_pool_of(agent):
    """The opponent pool's tensors, as a checkpoint holds them."""
    return trainer_of(agent)._pool.state_dict().per_rank
