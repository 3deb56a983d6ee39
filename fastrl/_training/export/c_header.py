"""The deterministic policy as one C99 header, from raw observations to actions."""

import copy
import math
import zlib

from torch import nn

from fastrl._envs.spaces import ScaledActionCodec, Space
from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.trees import Path, label, leaves
from fastrl._models.distributions import TanhGaussian
from fastrl._models.modules.actor_critic import ACTOR_HIDDEN_STATE
from fastrl._models.networks.layer_graph import LayerGraph
from fastrl._models.networks.tracing import NotLowerable, trace
from fastrl._models.policy import Policy
from fastrl._training.export.c_layers import variable, write_layers
from fastrl._training.export.c_text import Source, literal
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError, log
from fastrl._version import __version__

_HEADER = """\
/* A deterministic {algo} policy after {timesteps:,} steps, exported by fastrl {version}.
   It is C99 and C++, allocates nothing, and needs only libm (-lm).

{places}

   A class is a whole number in a float. Arrays are flattened row by row. */
#ifndef {guard}
#define {guard}

#include <math.h>

/* To put the functions in a library, define this as nothing, or as extern "C". */
#ifndef FASTRL_API
#define FASTRL_API static inline
#endif

#define FASTRL_OBSERVATION_SIZE {observation_size}
#define FASTRL_ACTION_SIZE {action_size}
#define FASTRL_MASK_SIZE {mask_size}
#define FASTRL_HIDDEN_SIZE {hidden_size}

/* What the policy remembers of an episode. A state of all zeros starts a new one. */
typedef struct {{
  int has_started;{state_fields}
}} fastrl_state;

/* Writes the action for an observation. */
FASTRL_API void fastrl_policy(const float *observation, float *action);

/* Starts a new episode for fastrl_policy. {memory} */
FASTRL_API void fastrl_reset(void);

/* Acts with a state of your own, so it can serve several episodes or threads. `mask` is NULL, or
   has FASTRL_MASK_SIZE entries, with 0 for each illegal class. It returns 1. But for an observation
   that is not finite or has an unknown class, or a mask that allows nothing, it returns 0, fills
   the action with NaN and leaves the state as it was. */
FASTRL_API int fastrl_act(fastrl_state *state, const float *observation, const float *mask,
                          float *action);

{arrays}
{functions}

FASTRL_API int fastrl_act(fastrl_state *state, const float *observation, const float *mask,
                          float *action) {{
{body}
  state->has_started = 1;
  return 1;
}}

static fastrl_state fastrl_own_state;

FASTRL_API void fastrl_policy(const float *observation, float *action) {{
  fastrl_act(&fastrl_own_state, observation, 0, action);
}}

FASTRL_API void fastrl_reset(void) {{ fastrl_own_state.has_started = 0; }}

#endif
"""
_REFUSE = "return fastrl_refuse(action);"


def _places(spaces: dict[Path, Space]) -> dict[Path, range]:
    """Where each leaf of a space lies in its flat array."""
    places, first = {}, 0
    for path, space in spaces.items():
        places[path] = range(first, first + math.prod(space.shape or ()))
        first = places[path].stop
    return places


def _described(root: str, spaces: dict[Path, Space]) -> list[str]:
    lines = []
    for path, place in _places(spaces).items():
        space = spaces[path]
        kind = f"{type(space).__name__} of shape {space.shape}" if space.shape else str(space)
        part = f"{label('', path)}, " if path else ""
        lines.append(f"   {root}[{place.start}] to {root}[{place.stop - 1}]: {part}{kind}")
    # A key could otherwise end the comment, or form a trigraph.
    return [line.replace("*", "x").replace("?", "_") for line in lines]


def _traced_actor(policy: Policy) -> tuple[LayerGraph, dict[str, nn.Parameter]]:
    problem = "it has a CNN"
    if not policy.task_spec.cnn:
        module = copy.deepcopy(policy.actor.module).cpu().eval()
        outputs = [
            name for name in ("policy", ACTOR_HIDDEN_STATE) if name in policy.actor.head_sizes
        ]
        try:
            return trace(module, outputs, policy.actor.input_spec), dict(module.named_parameters())
        except NotLowerable as error:
            problem = str(error)
    raise FastRLError(f"this policy cannot be written as C, since {problem}: export it as ONNX")


def _write_frame(source: Source, policy: Policy, places: dict[Path, range]) -> None:
    """Encodes the observation as the array `frame`."""
    codec = policy.layout.codec.observations
    source.write(f"""
        if (!fastrl_all_finite(observation, FASTRL_OBSERVATION_SIZE)) {_REFUSE}
        float frame[{codec.size}];
    """)
    for leaf in codec.leaves:
        place, column = places[leaf.path], leaf.columns.start
        if leaf.classes is None:
            source.write(
                f"fastrl_copy(observation + {place.start}, frame + {column}, {leaf.size});"
            )
            continue
        for entry, first, count in zip(place, *leaf.classes, strict=True):
            arguments = f"observation[{entry}], {first}, {count}, frame + {column}"
            source.write(f"if (!fastrl_one_hot({arguments})) {_REFUSE}")
            column += count


def _write_inputs(source: Source, policy: Policy) -> None:
    """Makes the array `inputs`, as `InputLayout` and `InputSpec` do."""
    stack, codec = policy.layout.frame_stack, policy.layout.codec.observations
    spec, kept = policy.actor.input_spec, stack.depth - 1
    if stack.depth == 1:
        source.write("float *inputs = frame;")
    else:
        numbers = codec.size - codec.pixels
        place = f"part * {numbers} + i"
        if codec.pixels:
            of_pixel = f"part * {codec.pixels} + i"
            place = f"i < {codec.pixels} ? {of_pixel} : {spec.pixels - codec.pixels} + {place}"
        source.write(f"""
            float inputs[{spec.size}];
            for (int i = 0; i < {codec.size}; i++) {{
              /* This entry's history, oldest first, and then its differences of each order. */
              float history[{stack.depth}];
              for (int t = 0; t < {stack.depth}; t++) {{
                history[t] = state->has_started && t < {kept} ? state->frames[t][i] : frame[i];
              }}
              for (int order = 0; order <= {stack.differences}; order++) {{
                for (int t = 0; t < {stack.frames}; t++) {{
                  const int part = t * {1 + stack.differences} + order;
                  inputs[{place}] = history[{stack.differences} + t];
                }}
                for (int t = {kept}; t > 0; t--) history[t] -= history[t - 1];
              }}
            }}
        """)
    if spec.scaler is not None:
        shift, scale, limit = (
            source.array(f"observation_{name}", tensor.cpu().numpy())
            for name, tensor in spec.scaler._asdict().items()
        )
        x = f"inputs[{spec.pixels} + i]" if spec.pixels else "inputs[i]"
        source.write(f"""
            for (int i = 0; i < {width(spec.numbers)}; i++) {{
              const float limit = {limit}[i];
              {x} = fastrl_clip(({x} - {shift}[i]) * {scale}[i], -limit, limit);
            }}
        """)


def _write_action(source: Source, policy: Policy, head: str, observed_mask: str) -> None:
    """Decodes the array `head`, as `ActionCodec` does."""
    codec = policy.actions
    source.write(f"if (!fastrl_all_finite({head}, {codec.size})) {_REFUSE}")
    source.write("int best;" if codec.segments else "(void)mask;")
    places = _places({path: leaf.space for path, leaf in codec.leaves.items()})
    for path, leaf in codec.leaves.items():
        for place, entry in zip(places[path], range(codec.size)[leaf.entries], strict=True):
            if leaf.is_discrete:
                logits = f"{sum(codec.segments[:entry])}, {codec.segments[entry]}"
                first = codec.first_classes[entry]
                source.write(f"""
                    best = fastrl_best_class({head}, mask, {observed_mask}, {logits});
                    if (best < 0) {_REFUSE}
                    action[{place}] = (float){f"({first} + best)" if first else "best"};
                """)
                continue
            value = f"{head}[{codec.logits + entry}]"
            if isinstance(policy.distribution, TanhGaussian):
                value = f"tanhf({value})"
            if isinstance(codec, ScaledActionCodec):
                value += f" * {literal(codec.half_range[entry])} + {literal(codec.centre[entry])}"
            bounds = f"{literal(codec.low[entry])}, {literal(codec.high[entry])}"
            value = f"fastrl_clip({value}, {bounds})"
            if codec.is_integer[entry]:
                value = f"rintf({value})"
            source.write(f"action[{place}] = {value};")


def _write_next_state(source: Source, policy: Policy, graph: LayerGraph) -> list[str]:
    """Returns the fields that the state needs."""
    fields, kept = [], policy.layout.frame_stack.depth - 1
    if ACTOR_HIDDEN_STATE in graph.outputs:
        fields.append("float hidden[FASTRL_HIDDEN_SIZE];")
        hidden = variable(graph.outputs[ACTOR_HIDDEN_STATE])
        source.write(f"fastrl_copy({hidden}, state->hidden, FASTRL_HIDDEN_SIZE);")
    if kept:
        size = policy.layout.codec.observations.size
        fields.append(f"float frames[{kept}][{size}];")
        source.write(f"""
            for (int t = 0; t < {kept}; t++) {{
              const int is_older = state->has_started && t + 1 < {kept};
              fastrl_copy(is_older ? state->frames[t + 1] : frame, state->frames[t], {size});
            }}
        """)
    return fields


def to_c(agent: AgentInternals) -> bytes:
    policy, source = agent.policy, Source()
    graph, parameters = _traced_actor(policy)
    codec, hidden_size = policy.layout.codec, policy.actor.head_sizes.get(ACTOR_HIDDEN_STATE, 0)
    # A central critic's privileged state is not there once a policy is deployed.
    privileged = (policy.task_spec.state_key,) if codec.has_state_key else None
    observed = {path: leaf for path, leaf in leaves(agent.spaces[0]) if path[:1] != privileged}
    places, actions = _places(observed), dict(leaves(agent.spaces[1]))

    _write_frame(source, policy, places)
    _write_inputs(source, policy)
    if hidden_size:
        source.write("""
            float hidden[FASTRL_HIDDEN_SIZE] = {0.0f};
            if (state->has_started) fastrl_copy(state->hidden, hidden, FASTRL_HIDDEN_SIZE);
        """)
    write_layers(source, graph, parameters, policy.actor.input_spec.size)
    observed_mask = "0"
    if codec.mask_key is not None:
        observed_mask = f"observation + {places[codec.mask_key.leaves[0].path].start}"
    elif policy.task_spec.masks:
        log.warning(
            "this policy trained with action masks, so pass them to fastrl_act: fastrl_policy takes"
            " none, and may choose an illegal action"
        )
    _write_action(source, policy, variable(graph.outputs["policy"]), observed_mask)
    fields = _write_next_state(source, policy, graph)

    arrays, body = "\n".join(source.arrays.values()), source.body()
    return _HEADER.format(
        algo=agent.algo.upper(),
        timesteps=agent.trainer.counters.timesteps,
        version=__version__,
        places="\n".join(_described("observation", observed) + _described("action", actions)),
        # A second policy in the same file must clash with this one, and not be skipped in silence.
        guard=f"FASTRL_POLICY_{zlib.crc32((arrays + body).encode()):08X}_H",
        observation_size=sum(map(len, places.values())),
        action_size=sum(map(len, _places(actions).values())),
        mask_size=policy.actions.logits,
        hidden_size=hidden_size,
        state_fields="".join(f"\n  {field}" for field in fields),
        memory="Call it before each one." if fields else "This policy does not need it.",
        arrays=arrays,
        functions=source.functions(),
        body=body,
    ).encode()
