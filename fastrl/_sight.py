"""What the actor and the critic each see of a row, and the statistics that standardise it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastrl._comm.base import Communicator
from fastrl._errors import FastRLError, suggest
from fastrl._machine import require_memory
from fastrl._nets.view import View
from fastrl._normalize import ObservationScaler
from fastrl._rows import RowLayout
from fastrl._settings.agent import AgentSettings
from fastrl._spaces import Array
from fastrl._spaces.signals import width

_BYTES_PER_INPUT = 32  # A normaliser's.


def _standardized_features(layout: RowLayout, keys: tuple[str, ...] | None) -> Array:
    codec = layout.codec.observations
    numeric = [leaf for leaf in codec.leaves if leaf not in codec.images]
    known = list(dict.fromkeys(str(leaf.path[0]) for leaf in numeric if leaf.path))
    for key in keys or ():
        if key not in known:
            has = f"those are {', '.join(known)}" if known else "it has none"
            raise FastRLError(
                f"norm_obs_keys names {key}, which is no key of the observation's numbers"
                f"{suggest(key, known) or '; ' + has}"
            )
    chosen = [keys is None or str(leaf.path[:1] and leaf.path[0]) in keys for leaf in numeric]
    frame = np.repeat(np.array(chosen, bool), [leaf.size for leaf in numeric])
    return np.tile(frame, layout.history.parts)


class Sight:
    """A central critic sees the features and the privileged state, and no images.

    A critic's rows may go on with that many `actions`.
    """

    def __init__(
        self,
        layout: RowLayout,
        settings: AgentSettings,
        comm: Communicator,
        device: torch.device,
        actions: int,
    ) -> None:
        require_memory(_BYTES_PER_INPUT * layout.size, f"{layout.size:,} inputs (frame_stack)")
        self._first = first = layout.features.start
        self.scalers: dict[str, ObservationScaler] = {}
        chosen = _standardized_features(layout, settings.norm_obs_keys)
        link = layout.link.start if layout.memories else None
        self.actor = View(
            layout.size, layout.features, None, layout.pixels, layout.mask, layout.memories, link
        )
        self.critic = replace(
            self.actor,
            row_size=layout.size + actions,
            numbers=slice(first, layout.other_actions.stop + actions),
            pixels=0 if width(layout.state) else layout.pixels,
        )
        passing = width(layout.other_actions) + actions
        if settings.normalize_obs and len(chosen):
            scaler = self.scalers["obs_normalizer"] = ObservationScaler(
                chosen, comm, device, passing
            )
            self.actor = replace(self.actor, scaler=scaler.scaling)
            if not width(layout.state):
                self.critic = replace(self.critic, scaler=scaler.with_actions)
        if width(layout.state) and settings.normalizes_state:
            chosen = np.concatenate([chosen, np.ones(width(layout.state), bool)])
            scaler = self.scalers["state_normalizer"] = ObservationScaler(
                chosen, comm, device, passing
            )
            self.critic = replace(self.critic, scaler=scaler.with_actions)

    def observe(self, table: Tensor, rows: Tensor) -> None:
        for scaler in self.scalers.values():
            columns = table[:, self._first : self._first + len(scaler.mean)]
            scaler.update(columns.contiguous(), rows)
