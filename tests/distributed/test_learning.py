"""Ranks that learn together, under a real launcher."""

import sys

import pytest
import torch
from safetensors.torch import load_file

import fastrl

from support import off_policy, scenarios
from support.commands import read_json, read_rows, untimed
from support.launchers import mpich, open_mpi, run_scenarios
from support.scenarios import assert_as_one, assert_identical
from support.toy_envs import same_tensors

pytestmark = pytest.mark.mpi

OF_ANY_SIZE = (
    "sums",
    "as_one",
    "on_policy_as_one",
    "minibatches",
    "resuming",
    "callbacks",
    "whole_run",
    "threads",
)
OF_TWO = (
    *(
        "uneven",
        "a_rank_without_samples",
        "moments",
        "unlike_starts",
        "caught_failures",
        "changing_settings",
    ),
    *(
        "warnings",
        "env_workers",
        "off_policy_learning",
        "off_policy_resuming",
        "on_policy_resuming",
        "on_policy_without_samples",
        "everything_at_once",
        "recurrent_as_one",
        "self_play",
        "staging",
        "finalize_by_hand",
    ),
)
JOBS = {"2": (mpich, 2), "3": (mpich, 3), "4": (mpich, 4), "2-open-mpi": (open_mpi, 2)}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    done = {}

    def job(name):
        if name not in done:
            (launcher, ranks), folder = JOBS[name], tmp_path_factory.mktemp("job")
            names = OF_ANY_SIZE + OF_TWO * (ranks == 2)
            done[name] = None  # A job that fails must not run again for each test.
            done[name] = run_scenarios(launcher(), ranks, folder, *names) | {"folder": folder}
        assert done[name] is not None, "the job failed in an earlier test"
        return done[name]

    return job


@pytest.fixture(params=JOBS)
def job(request, jobs):
    return jobs(request.param)


@pytest.fixture(params=["2", "2-open-mpi"])
def pair(request, jobs):
    return jobs(request.param)


@pytest.fixture(scope="module")
def alone():
    return scenarios.as_one() | scenarios.on_policy_as_one()


@pytest.mark.parametrize("case", scenarios.AS_ONE)
def test_ppo_ranks_equal_one_process_with_all_of_their_samples(job, alone, case):
    assert_as_one([results[case] for results in job["as_one"]], alone[case])


@pytest.mark.parametrize("algo", scenarios.ON_POLICY_AS_ONE)
def test_the_other_algorithms_ranks_equal_one_process(job, alone, algo):
    assert_as_one([results[algo] for results in job["on_policy_as_one"]], alone[algo])


def test_the_other_algorithms_resume_exactly_and_allow_a_rank_without_samples(pair):
    assert all(same_tensors(*both) for rank in pair["on_policy_resuming"] for both in rank)
    for outcomes in zip(*pair["on_policy_without_samples"], strict=True):
        assert_identical(outcomes)
        assert all(tensor.isfinite().all() for tensor in outcomes[0][1][-1].values())


@pytest.mark.parametrize("algo", off_policy.MEMBERS)
def test_off_policy_ranks_replay_their_own_steps_into_one_gradient(pair, algo):
    first, second = (results[algo] for results in pair["off_policy_learning"])
    assert_identical([first, second])
    assert first[0][-1]["timesteps"] == 90 and first[0][-1]["gradient_steps"]
    assert (len(first[2]), len(second[2])) == (30, 50) and not first[2][-9:].equal(second[2][-9:])
    (own, total), (other, _) = first[3], second[3]
    assert (own != other).any() and (own + other == total).all()


def test_off_policy_ranks_resume_exactly_with_every_buffer(pair, caplog):
    for rank in pair["off_policy_resuming"]:
        assert all(same_tensors(whole, other) for whole, *others in rank for other in others)
    assert next(fastrl.load(pair["folder"] / "own0/sac").iterate(2))["gradient_steps"] == 1
    assert "1 of the 2 ranks' replay buffers are dropped" in caplog.text


def test_the_compared_cases_backtrack_stop_early_and_adapt(alone):
    assert any(report["backtracks"] for report in alone["trpo"][0])
    assert min(report["kl"] for report in alone["kl_penalty"][0]) > 2e-5
    assert 0 < min(report["gradient_steps"] for report in alone["kl_stop"][0]) < 30
    assert len({report["learning_rate"] for report in alone["adaptive"][0]}) > 1


def test_a_minibatch_is_the_union_of_the_ranks_minibatches(job):
    outcomes = job["minibatches"]
    envs, batch = scenarios.ALL_ENVS // len(outcomes), 84 // len(outcomes)
    assert not outcomes[0][2][0].equal(outcomes[1][2][0])

    def union(orders):
        rows = [o // envs * scenarios.ALL_ENVS + o % envs + r * envs for r, o in enumerate(orders)]
        return torch.cat(
            [torch.cat(parts) for parts in zip(*(r.split(batch) for r in rows), strict=True)]
        )

    unions = map(union, zip(*(orders for *_, orders in outcomes), strict=True))
    assert_as_one(outcomes, scenarios.minibatches(lambda order, *_: order.copy_(next(unions))))


def test_ranks_are_weighted_by_their_numbers_of_episodes_and_samples(pair):
    assert_as_one(pair["uneven"], scenarios.uneven())
    first = pair["uneven"][0][0][0]
    assert (first["timesteps"], first["episodes"]) == (8 + 12 + 14 + 16, 8 + 4 + 2)
    assert first["episode_length"] == pytest.approx((8 * 1 + 4 * 3 + 2 * 5) / 14)


def test_a_rank_may_have_no_samples(pair):
    assert_identical(pair["a_rank_without_samples"])
    reports, states = pair["a_rank_without_samples"][0]
    assert [report["timesteps"] for report in reports] == [4, 7, 11, 14]
    assert {report["gradient_steps"] for report in reports} == {4}
    assert all(tensor.isfinite().all() for tensor in states[-1].values())


def test_sums_of_any_size_and_type(job):
    ranks = len(job["sums"])
    assert job["sums"] == [({ranks * (ranks + 1) / 2}, 0, sys.platform == "linux")] * ranks


def test_normalisers_pool_sums_and_counts(pair):
    for near_zero, far_off in pair["moments"]:
        assert near_zero == pytest.approx([24, 5, 25])
        assert far_off == pytest.approx([24, 1e9 + 5, 25], rel=1e-12)


def test_ranks_start_from_one_network_and_their_own_seeds(pair):
    assert_identical(pair["unlike_starts"])
    (_, states, seeds, actions), (*_, other_seeds, other_actions) = pair["unlike_starts"]
    assert states[-1]["encoder.1.running_mean"].any()
    assert len({*seeds, *other_seeds}) == len({*map(tuple, actions + other_actions)}) == 6


@pytest.fixture(scope="module")
def on_devices(emulated, tmp_path_factory):
    """A job of its own, since only it needs the emulator."""
    folder = tmp_path_factory.mktemp("job")
    return run_scenarios(mpich(), 2, folder, "unlike_devices")["unlike_devices"]


def test_ranks_with_different_sample_counts_stay_in_step_on_the_fused_kernels(on_devices):
    first, second = (rank["uneven minibatches"] for rank in on_devices)
    assert first[0] == second[0] and min(first[0]) > 0 and same_tensors(first[1], second[1])


@pytest.mark.parametrize("case", ["torch beside a CPU", "fused beside a CPU", "both fused"])
def test_ranks_on_gpus_learn_what_one_process_on_a_cpu_does(on_devices, case):
    (steps, weights), (other_steps, other_weights) = (rank[case] for rank in on_devices)
    expected_steps, expected = scenarios.on_devices()
    assert steps == other_steps == expected_steps and 0 < min(steps) < 30
    assert same_tensors(weights, other_weights)
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-4)


def test_one_ranks_callback_or_break_stops_all(job):
    others = len(job["callbacks"]) - 1
    for reports, timesteps, weights in job["callbacks"]:
        assert [report["only_here"] for report in reports] == [7, 7]
        assert reports[0]["length"] == pytest.approx(16 * (others + 1) / (8 * others + 2))
        assert timesteps == 3 * 16 * (others + 1)
        assert same_tensors(weights, job["callbacks"][0][2])


def test_any_ranks_file_resumes_exactly_and_rank_0_alone_needs_it(job):
    whole = job["resuming"][0][0]
    assert f"episodes.rank{len(job['resuming']) - 1}.window" in whole
    assert all(same_tensors(whole, other) for rank in job["resuming"] for other in rank)


def test_one_process_opens_the_file_whole_and_trains_on(job, tmp_path, caplog):
    path, ranks = job["folder"] / "own0/agent.safetensors", len(job["resuming"])
    agent = fastrl.load(path)
    agent.save(tmp_path / "copy")
    assert same_tensors(load_file(path), load_file(tmp_path / "copy"))
    assert agent.learn(32).num_timesteps == 64 * ranks + 32
    assert agent.state_dict()["obs_normalizer.count"] == agent.num_timesteps
    (line,) = caplog.messages
    assert f"ranks goes from {ranks} to 1" in line and "episodes restart" in line


def test_a_run_has_one_folder_and_one_result(job):
    run, ranks = job["folder"] / "run", len(job["whole_run"])
    stored = read_json(run / "summary.json")
    assert (stored["workers"], stored["ended_by"]) == (ranks, "stop_at_return")
    assert stored["wall_seconds"] > stored["train_seconds"] > stored["communication_seconds"] > 0
    assert ["eval_return_mean" in row for row in read_rows(run)][-2:] in ([False, True], [True])
    for summary, evaluated_alone, tensors in job["whole_run"]:
        assert summary["eval_return_mean"] == stored["eval_return_mean"] == evaluated_alone
        assert same_tensors(tensors, load_file(run / "checkpoints/last.safetensors"))


def test_ranks_must_change_settings_together_but_have_their_own_demonstrations(pair):
    for pairs, _, error in pair["changing_settings"]:
        assert all(same_tensors(*both) for both in pairs)
        assert "gradient_steps is 2 here and 1 on rank 0" in error
    assert [stored for _, stored, _ in pair["changing_settings"]] == [40, 45]


def test_a_failure_is_raised_on_every_rank_and_can_be_caught(pair):
    (root, weights), (other, other_weights) = pair["caught_failures"]
    assert other[0] == "ZeroDivisionError: the simulator broke"
    assert root[0].startswith("RunError: rank 1 failed:\nTraceback") and root[0].endswith(other[0])
    assert other[1] == root[1].replace(": ", ": rank 0: ", 1) and "reward holds NaN" in root[1]
    causes = (
        "gamma is 0.91 here and 0.9 on rank 0",
        "to train is 101 here",
        "of shape [8, 4] here",
    )
    for cause, *messages in zip(causes, root[2:], other[2:], strict=True):
        assert all(cause in message for message in messages)
    assert same_tensors(weights, other_weights)


def test_rank_0_logs_each_warning_once_and_for_all(pair):
    (retired, seeds, no_gpu), silent = pair["warnings"]
    assert "different seeds" in seeds
    assert "Pendulum-v0" in retired and no_gpu.startswith("rank 1: device cuda:99") and not silent


def test_environment_workers_do_not_join_mpi(pair):
    assert pair["env_workers"] == [[([], False)] * 5] * 2


def test_the_ranks_share_the_processors(job):
    cores = fastrl._utils.resources.usable_cpus()
    for threads, own_cores in job["threads"]:
        assert 1 <= threads <= min(own_cores, max(1, cores // len(job["threads"])))


def test_a_gpus_gradient_is_staged_unless_mpi_can_read_it(pair):
    for results, _ in pair["staging"]:
        assert results == [([3.0] * 5, ["cpu"], 0), ([3.0] * 5, [], 1)]


def test_an_rnn_masks_dicts_and_a_central_critic_resume_on_two_ranks(pair):
    (whole, resumed), (other_whole, other_resumed) = pair["everything_at_once"]
    assert [*map(untimed, whole[0])] == [*map(untimed, resumed[0])]
    assert whole[0][-1]["timesteps"] == 192 and not same_tensors(*whole[1])
    for run in (resumed, other_whole, other_resumed):
        assert same_tensors(whole[1][-1], run[1][-1])
    assert {"actor_rnn", "critic_rnn", "state_normalizer"} < {n.split(".")[0] for n in whole[1][0]}


def test_recurrent_ranks_equal_one_process_with_all_of_their_sequences(pair):
    alone = scenarios.recurrent_as_one()[1][-1]
    torch.testing.assert_close(pair["recurrent_as_one"][1][1][-1], alone, rtol=1e-3, atol=2e-5)


def test_ranks_promote_opponents_together_on_all_of_their_episodes(pair):
    (reports, pool, _), (other_reports, *other_pools) = pair["self_play"]
    assert [*map(untimed, reports)] == [*map(untimed, other_reports)]
    assert reports[-1]["promotions"] >= 2 and all(same_tensors(pool, p) for p in other_pools)
