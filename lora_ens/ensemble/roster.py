"""The members of an ensemble at one moment. A swap makes a new roster, so no cache can go stale."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from lora_ens.data import digest
from lora_ens.data.tokenization import Tokens
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.member import Member
from lora_ens.engine.stack import Stack, blocks_in_common
from lora_ens.errors import LoraEnsError
from lora_ens.settings import MAX_MEMBERS


class Roster:
    def __init__(self, backbone: Backbone, members: Sequence[Member]) -> None:
        self.backbone, self.members = backbone, list(members)
        self.names = [member.name for member in members]
        if not 1 <= len(members) <= MAX_MEMBERS:
            raise LoraEnsError(f"That makes {len(members)} members; an ensemble has from 1 to {MAX_MEMBERS}.")
        self.invocation = members[0].invocation
        for member in members:
            member.require_fit(backbone)
            # Some file systems would save two names that differ only by case to one folder.
            if sum(name.casefold() == member.name.casefold() for name in self.names) > 1:
                raise LoraEnsError(f"Two members would be named {member.name!r}. Give one another name.")
            if member.invocation != self.invocation:
                raise LoraEnsError(
                    f"Members {members[0].name!r} and {member.name!r} differ in alora_invocation_tokens. "
                    "Members must all be ordinary LoRA, or all be Activated LoRA that starts at one marker."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return Roster, (self.backbone, self.members)

    @cached_property
    def stack(self) -> Stack:
        return Stack(self.backbone, self.members, blocks_in_common(self.members)).deduplicated()

    @cached_property
    def checksum(self) -> str:
        return digest([member.checksum for member in self.members])

    def only(self, names: Sequence[str]) -> "Roster":
        if isinstance(names, str):
            raise LoraEnsError(f"Members' names come as a list, such as [{names!r}].")
        return Roster(self.backbone, [self._named(name) for name in names])

    def without(self, name: str) -> "Roster":
        leaving = self._named(name)
        return Roster(self.backbone, [member for member in self.members if member is not leaving])

    def added(self, member: Member) -> "Roster":
        return Roster(self.backbone, [*self.members, member])

    def updated(self, members: Sequence[Member]) -> "Roster":
        """With these members in the place of their namesakes."""
        new = {self._named(member.name).name: member for member in members}
        return Roster(self.backbone, [new.get(member.name, member) for member in self.members])

    def activated(self, marker: Tokens) -> "Roster":
        """As Activated LoRA from `marker` on. Members that have learned one way already keep to it."""
        if not marker or any(member.is_trained for member in self.members):
            return self
        start = {"alora_invocation_tokens": list(marker)}
        return Roster(
            self.backbone, [replace(member, config=member.config | start) for member in self.members]
        )

    def _named(self, name: str) -> Member:
        if name not in self.names:
            raise LoraEnsError(f"There is no member {name!r}; the members are {', '.join(self.names)}.")
        return self.members[self.names.index(name)]
