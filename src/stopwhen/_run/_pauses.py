"""Keep a run's state across its framework's pause, as one text for each policy of an agent, which any store keeps."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, MutableMapping

from .._policy._plan import Plan
from .._policy._saved import Saved
from .._policy._saving import Saver, limits_of, shape_of
from .._warn import warn


class Pauses:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._saver = plan, Saver(plan)
        #: The limits are read before anything is spent, when a condition with several limits still shows its first.
        self._limits = limits_of(plan)
        #: The states that the run's pause filled in. None unless it has paused.
        self.latest: Mapping[str, str] | None = None

    def _key(self) -> tuple[str, str]:
        """Give checksums of the policy's shape and of its limits, which tell two policies of one shape apart."""
        shape, limits = shape_of(self._plan.nodes), [limit and float(limit) for limit in self._limits]
        return f"{zlib.crc32(json.dumps(shape).encode()):08x}", f"{zlib.crc32(json.dumps(limits).encode()):08x}"

    def own_key(self, states: Mapping[str, str]) -> str | None:
        """Find this policy's key: an exact match, or else the latest with the same shape, since limits may change."""
        shape, limits = self._key()
        alike = [key for key in states if key.startswith(shape)]
        return f"{shape}-{limits}" if f"{shape}-{limits}" in alike else next(reversed(alike), None)

    def save(self, states: MutableMapping[str, str], conversation: str) -> None:
        problems: list[Exception] = []
        saved = Saved(nodes=self._saver.save(problems), conversations={"": conversation})
        states["-".join(self._key())] = json.dumps(saved.as_json(), separators=(",", ":"))
        self.latest = states
        if problems:
            warn(f"The run is pausing, and a condition will start again when it resumes. {problems[0]}")

    def load(self, states: Mapping[str, str]) -> Saved | None:
        """Give this policy's state among `states`, or None.

        A state that does not fit only warns, so that a run which a person has waited on does not fail.
        """
        if not states:
            return None
        try:
            if (key := self.own_key(states)) is not None:
                return Saved.from_json(json.loads(states[key]))
            earlier = (node for state in states.values() for node in Saved.from_json(json.loads(state)).nodes)
            counted = {node.kind for node in earlier if not node.children and (node.state or node.custom or node.stop)}
            if counted.isdisjoint(kind for kind, _ in shape_of(self._plan.nodes)):
                return None  # another policy altogether, which has lost nothing
            raise ValueError("It was paused under a policy of another shape. Only limits may differ.")
        except (TypeError, ValueError) as error:
            warn(f"The run is resuming without its saved state, so its limits start again. {error}")
            return None
