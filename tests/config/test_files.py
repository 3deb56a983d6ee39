from pathlib import Path

import pytest

from fastrl import FastRLError
from fastrl._cli.train_flags import read_settings_file, split_settings
from fastrl._config.files import read_config
from fastrl._config.schedules import Linear

from support.commands import train

pytestmark = pytest.mark.usefixtures("scratch_folder")

TEXTS = {
    "c.toml": """# é
Algo = "PPO"
learning-rate = 1e-4
total_timesteps = 1e6
normalize_obs = true
activation = "ReLU"
net_arch = [32, 16]
seed = 10
target_kl = "none"
[env_kwargs]
g = 1e1
""",
    "c.YML": """# é
Algo: PPO
learning-rate: 1e-4
total_timesteps: 1_000_000
normalize_obs: True
activation: ReLU
net_arch:
  - 32
  - 16
seed: 010
target_kl:
env_kwargs: {g: 1e1}
""",
    "c.json": """{"Algo": "PPO", "learning-rate": "1e-4", "total_timesteps": 1.0e6,
"normalize_obs": true, "activation": "ReLU", "net_arch": [32, 16], "seed": 10, "target_kl": null,
"env_kwargs": {"g": 10}}""",
}
EXPECTED = {
    "algo": "ppo",
    "learning_rate": 1e-4,
    "total_timesteps": 10**6,
    "normalize_obs": True,
    "activation": "relu",
    "net_arch": (32, 16),
    "seed": 10,
    "target_kl": None,
    "env_kwargs": {"g": 10},
}
ZOO = """
default:
  n_timesteps: !!float 5e5
  policy: 'MlpPolicy'
Hopper-v4: &walkers
  normalize: true
  n_timesteps: !!float 2e6
  learning_rate: lin_3e-4
  policy_kwargs: "dict(log_std_init=-2,
                       ortho_init=False, activation_fn=nn.ReLU,
                       net_arch=dict(pi=[32, 8], vf=[16]))"
Pendulum-v0:
  <<: *walkers
  n_envs: 4
  frame_stack: 2
  normalize: "{'norm_obs': False, 'norm_reward': True}"
  env_kwargs: "dict(g=3.5)"
Ant-v4:
  policy: GraphPolicy
  callback: some.Callback
  noise_type: 'normal'
  vec_env_wrapper: [some.module.Wrapper]
  policy_kwargs: "dict(activation_fn=nn.Mish, share_features_extractor=False)"
"""


def read(name, content, env=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    given = split_settings(read_settings_file(Path(name), {"env": env}))
    return given.task | given.run | given.agent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no_bom", "bom"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", TEXTS)
def test_every_format_opens_in_every_encoding_and_line_ending(name, newline, mark, encoding):
    content = (mark + TEXTS[name]).replace("\n", newline).encode(encoding)
    assert read(name, content) == read("no_suffix", content) == EXPECTED


def test_a_zoo_entry_means_what_it_means_in_the_zoo():
    assert read("ppo.yml", ZOO, "Pendulum-v1") == {
        "env": "Pendulum-v1",
        "preset": False,
        "n_envs": 4,
        "n_steps": 2048,
        "total_timesteps": 2_000_000,
        "learning_rate": Linear(3e-4, 0),
        "frame_stack": 2,
        "normalize_obs": False,
        "normalize_reward": True,
        "reward_clip": 10,
        "log_std_init": -2,
        "ortho_init": False,
        "activation": "relu",
        "net_arch": (32, 8),
        "critic_net_arch": (16,),
        "env_kwargs": {"g": 3.5},
    }


def test_a_zoo_file_trains_and_flags_override_it(capsys):
    Path("ppo.yml").write_text(ZOO)
    flags = "--config ppo.yml --total-timesteps 64 --n-steps 64 --n-envs 1 --eval-episodes 1"
    assert train(f"{flags} --env Pendulum-v1 --run-dir a") == 0
    assert "actor 6-32-8-1 relu, critic 6-16-1 relu" in capsys.readouterr().out
    assert train(f"{flags} --env CartPole-v1 --run-dir b") == 0
    assert "default entry is used" in capsys.readouterr().err
    assert read_config(Path("b/config.toml"))["learning_rate"] == 3e-4


def test_one_error_names_every_unsupported_key():
    with pytest.raises(FastRLError) as caught:
        read("ppo.yml", ZOO, "Ant-v4")
    words = "GraphPolicy callback noise_type vec_env_wrapper nn.Mish share_features_extractor"
    assert all(word in str(caught.value) for word in words.split())


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(60)
)
BAD_FILES = [
    ("c.toml", "n_steps = 1\nn-steps = 2", "sets n_steps twice"),
    ("c.yml", "gamma: 1\ngamma: 0", "sets gamma twice, line 2"),
    ("c.json", '{"gamma": 1, "gamma": 0}', "sets gamma twice"),
    ("c.yml", "n_timesteps: 1\ntotal_timesteps: 2", "sets total_timesteps twice"),
    ("c.yml", "gama: 0.9", "gama; did you mean gamma"),
    ("c.yml", "gamma: 0,9", "gamma must be"),
    ("c.yml", "n_steps: 1:30", "n_steps must be"),
    ("c.json", '{"gamma": NaN}', "gamma must be"),
    ("c.toml", "n_steps: 1", "not valid TOML.*line 1"),
    ("c.yml", "a: 1\n\tb: 2", "not valid YAML.*line 2"),
    ("c.yml", "a: 1\n---\nb: 2", "single document"),
    ("c.yml", "# to come", "holds no settings"),
    ("c.yml", "- 1", "must be a table"),
    ("c.txt", "what is this", "not valid JSON .* or TOML .* or YAML"),
    ("c.toml", b"a = 1\n# \xe9", r"not UTF-8 text \(line 2\)"),
    ("c.toml", "#" * 2**19, "larger than the 256 KiB"),
    ("c.toml", "a = " + "[" * 100_000, "nested more than 16"),
    ("c.toml", "a." * 100_000 + "a = 1", "nested more than 16"),
    ("c.json", '{"a": ' + "[" * 20 + "]" * 20 + "}", "nested more than 16"),
    ("c.json", "[" * 100_000, "nested more than 16"),
    ("c.yml", "a: " + "[" * 100_000, "nest"),
    ("c.yml", "a: " + "[" * 20 + "]" * 20, "nested more than 16"),
    ("c.yml", BOMB, "more than 100,000 values"),
    ("c.yml", "a: &a [*a]", "before it is complete"),
    ("c.yml", "a: !!python/object/apply:os.mkdir [ran]", "could not determine a constructor"),
    ("c.yml", "policy_kwargs: \"dict(net_arch=__import__('os').mkdir('ran'))\"", "never run"),
    ("c.yml", "policy_kwargs: dict(" + "-" * 4000 + "1)", "never run"),
    ("c.yml", "normalize: {training: 0, epsilon: 1}", "normalize's training, normalize's epsilon"),
    ("c.yml", "A-v0: {gamma: 1}\nB-v0: {gamma: 1}", "keyed by environment, so pass --env"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_bad_files_are_one_line_errors(name, content, message):
    with pytest.raises(FastRLError, match=message) as caught:
        read(name, content)
    assert name in str(caught.value) and "\n" not in str(caught.value)
    assert not Path("ran").exists()


def test_a_missing_entry_gets_a_suggestion():
    with pytest.raises(FastRLError, match="no entry for CartPole-v1; did you mean CartPole-v0"):
        read("c.json", '{"CartPole-v0": {"gamma": 1}}', "CartPole-v1")
