"""The experts that an answer's tokens were routed to."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardline_proto.v1 import generate_pb2 as pb


class Routes:
    """The routes of the positions from `start` on. A token's route is made when the token is computed."""

    def __init__(self, shape: pb.RouteShape, start: int, earlier: Self | None = None) -> None:
        """`earlier` has the positions before `start`, if those are wanted."""
        self._shape, self._dtype = shape, np.dtype(shape.dtype).newbyteorder("<")
        self.start, self._earlier = start, earlier
        self.token_bytes = shape.layers * shape.active * self._dtype.itemsize
        self._data = bytearray()

    def branch(self, position: int) -> Self:
        """For another answer to the same prompt, which takes the routes before `position` from this one."""
        return type(self)(self._shape, max(position, self.start), self)

    def add(self, routes: pb.Routes) -> None:
        """They replace any from their start on, which were those of rejected drafts."""
        self._data[(routes.start - self.start) * self.token_bytes :] = routes.experts

    def end_at(self, position: int) -> None:
        del self._data[max(position - self.start, 0) * self.token_bytes :]

    def to_array(self) -> NDArray[np.unsignedinteger]:
        """Return `[positions, layers, active]`."""
        data, wanted = bytearray(), 0
        if self._earlier is not None:
            wanted = (self.start - self._earlier.start) * self.token_bytes
            data = self._earlier._data[:wanted]
        if len(data) == wanted:  # Otherwise the first answer was aborted within the prompt, and there would be a gap.
            data += self._data
        return np.frombuffer(data, self._dtype).reshape(-1, self._shape.layers, self._shape.active)
