"""Which rank takes which slot, so that a rank needs few lanes.

A step is made of *rounds*: runs of as many slots as there are ranks, of which each rank takes one. So neither the
blocks of a step nor the blocks of a rank depend on the batch size. With 4 lanes a, b, c, d on 3 ranks:

    slot    0   1   2     3   4   5     6   7   8     9   10  11
    block   a0  b0  c0    d0  a1  b1    c1  d1  a2    b2  c2  d2
    rank    0   1   2     0   1   2     2   0   1     1   2   0

Think of the lanes as laid end to end in a ring, and of the ranks as equal stretches of that ring. Lanes are neighbours
there if their numbers differ by the number of ranks, because then each round is spread evenly over the ring. A rank
shares at most the two lanes at its ends. All ranks together hold `lanes + ranks - gcd`, which is the least possible.
"""

from dataclasses import dataclass
from math import gcd

import numpy as np

from .._util.arrays import Array


@dataclass(frozen=True)
class Deal:
    """The slots of some lanes, dealt to some ranks."""

    lanes: int
    ranks: int
    origin: int = 0  # a slot at which a round begins
    in_turn: bool = False  # whether slot g simply goes to rank g % ranks

    @classmethod
    def of(cls, lanes: int, ranks: int, origin: int, in_turn: bool = False) -> "Deal":
        """Where one number divides the other, taking turns is as good."""
        in_turn = in_turn or gcd(lanes, ranks) == min(lanes, ranks)
        return cls(lanes, ranks, 0 if in_turn else origin % ranks, in_turn)

    @property
    def _reduced(self) -> tuple[int, int, int]:
        """Slots, lanes and ranks fall into so many separate groups by their remainders, each of these sizes."""
        groups = gcd(self.lanes, self.ranks)
        return groups, self.lanes // groups, self.ranks // groups

    def is_round(self, slot: int) -> bool:
        """Whether each rank has exactly one slot among the next `ranks`."""
        return self.in_turn or slot % self.ranks == self.origin

    def slots(self, rank: int, first: int, rounds: int) -> Array:
        """A rank's, in the rounds from slot `first` on."""
        if self.in_turn:
            return np.arange(first + (rank - first) % self.ranks, first + rounds * self.ranks, self.ranks)
        groups, lanes, ranks = self._reduced
        member, group = divmod(rank, groups)
        starts = -((group - first) // groups) + ranks * np.arange(rounds)
        slots: Array = (starts + (member * lanes - starts % lanes) % ranks) * groups + group
        return slots

    def takers(self, slots: Array) -> Array:
        if self.in_turn:
            return slots % self.ranks
        groups, lanes, ranks = self._reduced
        places, group = np.divmod(slots, groups)
        starts = -((group - slots + (slots - self.origin) % self.ranks) // groups)
        takers: Array = (places - starts + starts % lanes) * pow(lanes, -1, ranks) % ranks * groups + group
        return takers

    def lanes_of(self, rank: int) -> list[int]:
        return sorted(set((self.slots(rank, self.origin, self._reduced[1]) % self.lanes).tolist()))

    def holders(self, lane: int) -> list[int]:
        groups, _, ranks = self._reduced
        if self.in_turn:
            return list(range(lane % groups, self.ranks, groups))
        return [member % ranks * groups + lane % groups for member in self._members(lane, 0, ranks - 1)]

    def owner(self, lane: int) -> int:
        """The one holder that speaks for a lane. It takes as large a part of it as any."""
        groups, _, ranks = self._reduced
        if self.in_turn:  # not the first holder, or one machine would have the owners of all lanes
            return (lane + self.lanes * (lane % ranks)) % self.ranks
        return self._members(lane, ranks // 2, ranks // 2)[0] % ranks * groups + lane % groups

    def _members(self, lane: int, first: int, last: int) -> range:
        """The ranks of a lane's group that cover these points of its stretch of the ring, which has one for each."""
        groups, lanes, ranks = self._reduced
        start = -(lane // groups) * pow(ranks, -1, lanes) % lanes * ranks
        return range(-(-(start + first) // lanes), -(-(start + last) // lanes) + 1)
